"""The bubblewrap runner: the host's programs, read-only, around a root folder that lives in memory."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path
from typing import Any

from .folder import MB, Phase, TaskFolder
from .sandbox import BuildError, Sandbox, Stopped, expanding, spawn

SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib64"]  # mounted even where they are links, so that none can be swapped
ETC = ["alternatives", "ld.so.cache", "passwd", "group", "hosts", "resolv.conf", "ssl/certs"]
FLAGS = """--unshare-all --unshare-user --disable-userns --uid 0 --gid 0 --cap-drop ALL --cap-add CAP_DAC_OVERRIDE
    --hostname sandbox --as-pid-1 --new-session --die-with-parent --size {storage} --tmpfs / --dir /root --dir /tmp
    --proc /proc --dev /dev --size 67108864 --tmpfs /dev/shm --tmpfs /etc --symlink /usr/bin/python3 /etc/bin/python
    --setenv PATH /usr/local/bin:/usr/bin:/bin:/etc/bin --setenv HOME /root --setenv LANG C.UTF-8"""
NOBODY = 65534
OFFLINE = "--network=none "
END_OTHERS = "while kill -9 -1; do :; done"  # until the shell is alone
_PLAIN_IMAGE = re.compile(r"(docker\.io/)?(library/)?(python|debian|ubuntu)([:@]\S+)?")
_INSTALLS = re.compile(r"\b(apt(-get)?|apk|dnf|pip3?|conda|npm)\b[^&|;\n]* (install|add)\b|\b(uvx?|curl|wget) ")


def why_not_bubblewrap(folder: TaskFolder) -> str:
    """What the task asks for that takes a container, if anything."""
    for word, rest in folder.instructions:
        rest = rest if folder.wants_network(folder.manifest.agent) else rest.removeprefix(OFFLINE)
        if (
            word not in ("FROM", "WORKDIR", "ENV", "COPY", "RUN", "CMD", "LABEL", "EXPOSE")
            or (word == "FROM" and not _PLAIN_IMAGE.fullmatch(rest))
            or (word in ("COPY", "RUN") and re.match(r'--|\[\s*"|.*<<', rest))
            or (word == "RUN" and _INSTALLS.search(rest))
        ):
            return f"its Dockerfile says {word} {rest[:60]}"
    if not folder.has_dockerfile or folder.inside("environment/.dockerignore").exists():
        return "it has a .dockerignore, or no Dockerfile"
    script = re.sub(r"(?m)^\s*#.*", "", folder.test_script)
    if re.search(r"\bpytest\s", script) or _INSTALLS.search(script):
        return "its verifier uses pytest, or installs something"
    return ""


def _script(word: str, rest: str) -> str:
    """A Dockerfile instruction as shell. The build context is in /.context."""
    if word == "FROM" and "python" in rest:
        return "python3 --version"
    if word == "WORKDIR":
        return f"mkdir -p {expanding(rest.strip(chr(34)))} && cd {expanding(rest.strip(chr(34)))}"
    if word == "ENV":
        pairs = shlex.split(rest) if re.match(r"\S+=", rest) else ["=".join(rest.split(None, 1))]
        return f"export {' '.join(map(expanding, pairs))}"
    if word == "COPY" and not re.match(r"(\./)?skills[/\s]", rest):
        *sources, target = map(expanding, shlex.split(rest))
        return f"""(IFS=; to={target}; for pattern in {" ".join(sources)}; do for from in /.context/$pattern; do
            if [ -d "$from" ]; then mkdir -p "$to" && cp -a "$from/." "$to"
            else mkdir -p "$(dirname "$to"x)" && cp -p "$from" "$to"; fi || exit; done; done)"""
    return f"bash -c {shlex.quote(rest.removeprefix(OFFLINE))}" if word == "RUN" else ":"


class Bubblewrap(Sandbox):
    watch_every = 0.1

    def launch(self, network: bool) -> subprocess.Popen[bytes]:
        command = [shutil.which("bwrap") or "bwrap", *FLAGS.format(storage=self.storage).split()]
        for path in [*SYSTEM, *(f"/etc/{name}" for name in ETC)]:
            command += ["--ro-bind-try", path, path]
        # The user's own files stay hidden even if they lie somewhere like /usr/src/app.
        hidden = [
            str(mount / private.relative_to(mount.resolve()))
            for private in sorted({Path.home().resolve(), Path.cwd(), self.folder.path.parent})
            for mount in map(Path, SYSTEM)
            if mount.resolve() in private.parents and private.is_dir()
        ]
        command += [word for path in hidden for word in ("--tmpfs", path)]
        command += [word for path in ("/dev", "/etc", *hidden) for word in ("--remount-ro", path)]
        # The kernel exempts root from the limit on processes, and root owns the host's files.
        user: dict[str, Any] = {} if os.geteuid() else {"user": NOBODY, "group": NOBODY, "extra_groups": []}
        return spawn([*command, *["--share-net"] * network, "bash"], env={}, cwd="/", **user)

    def start(self, phase: Phase) -> None:
        super().start(phase)
        self.run(f"ulimit -u {self.options.max_processes} -d {self.memory // 1024}; echo 1000 >/proc/1/oom_score_adj")

    def begin(self) -> None:
        self.start(self.folder.manifest.agent)
        step = "copying environment/"
        try:
            self.upload(self.folder.pack("environment"), "/.context")
            for word, rest in self.folder.instructions:
                step = f"{word} {rest[:100]}"
                status, output = self.run(_script(word, rest), self.environment.build_timeout_sec)
                if status:
                    raise Stopped(output[-1500:].decode(errors="replace").strip())
            self.run(f"{END_OTHERS}; rm -rf /.context")
        except (Stopped, ValueError) as error:
            raise BuildError(f"the build failed under bubblewrap at `{step}`: {error}") from None

    def renew(self, phase: Phase) -> None:
        mounts = " ".join(f"--exclude=.{path}" for path in (*SYSTEM, "/etc", "/dev", "/proc"))
        pack = f"tar -cSf - --format=posix --anchored {mounts} -C / . 2>/dev/null"
        self.run(END_OTHERS)  # whatever they had printed is read now, and so stays out of the archive
        files = self.run(pack, limit=2 * self.storage + MB)[1]
        self.start(phase)
        for word, rest in self.folder.instructions:
            if word in ("WORKDIR", "ENV"):
                self.run(_script(word, rest))
        self.upload(files, "/")

    def _shells(self) -> list[int]:
        """The sandbox's process 1, as the host numbers it."""
        pid = self.process.pid
        return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))

    def excess(self) -> str:
        used = 0
        for root in (Path(f"/proc/{pid}/root") for pid in self._shells()):
            for files in map(os.statvfs, (root, root / "dev/shm")):
                used += 1024 * (files.f_files - files.f_ffree)  # even an empty file takes the kernel's memory
            for name in filter(str.isdigit, os.listdir(root / "proc")):
                with contextlib.suppress(OSError):
                    status = (root / "proc" / name / "status").read_bytes()
                    used += 1024 * sum(map(int, re.findall(rb"\nRss(?:Anon|Shmem):\s*(\d+)", status)))
        return f"it used more than {self.memory // MB} MB of memory" if used > self.memory else ""

    def kill(self) -> None:
        # With process 1, the kernel ends every process of the sandbox before bubblewrap returns.
        with contextlib.suppress(OSError, IndexError):
            return os.kill(self._shells()[0], signal.SIGKILL)
        self.process.kill()

"""The terminal environment in the real bubblewrap sandbox. Every guard is tried on files and servers made here."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import socket
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

import opid
from opid.cli import main
from opid.errors import Fault
from opid.rollout import Session
from opid_envs.terminal import bubblewrap
from opid_envs.terminal.episode import check_lines, read_reward
from opid_envs.terminal.folder import TaskFolder
from opid_envs.terminal.sandbox import BuildError

EXAMPLES = Path(__file__).parents[1] / "examples/terminal"
needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
pytestmark = needs_bubblewrap

COMPARE = "if cmp /app/answer /tests/expected; then echo 1; else echo 0; fi | tail -1 > /logs/verifier/reward.txt"


def make_task(parent, changes=()):
    files = {
        "instruction.md": "Write 42 to /app/answer.",
        "task.toml": "",
        "environment/Dockerfile": "FROM debian:12\nWORKDIR /app",
        "solution/solve.sh": "echo 42 > answer",
        "tests/test.sh": COMPARE,
        "tests/expected": "42\n",
    }
    for name, text in (files | dict(changes)).items():
        if text is not None:
            (path := parent / "task" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    return parent / "task"


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(changes=(), parent=tmp_path, **options):
            suite = opid.load_suite("terminal", path=make_task(parent, changes), **options)
            env = stack.enter_context(contextlib.closing(suite.open(suite.task("task"))))
            env.reset()
            return env

        yield start


@pytest.fixture
def public():
    """A folder that any user can read, so that only the sandbox can be what hides it."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder).resolve()


def running(word):
    commands = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            commands.append(path.read_bytes())
    return any(word.encode() in command for command in commands)


@pytest.mark.parametrize("name", ["failed-logins", "order-totals", "sort-photos"])
def test_the_oracle_of_each_example_passes_and_doing_nothing_fails(name):
    suite = opid.load_suite("terminal", path=EXAMPLES)
    for play, reward, mark in (("solve", 1, "✓"), ("finish", 0, "✗")):
        with contextlib.closing(suite.open(suite.task(name))) as env:
            env.reset()
            step = getattr(env, play)()
        assert (step.reward, step.score, step.success, step.done) == (reward, reward, bool(reward), True)
        assert [line[:7] for line in step.observation.splitlines()] == [f"{mark} test_"] * 2


@pytest.mark.parametrize(("turns", "typed"), [(1, []), (33, ["true"] * 32), (30, ["submit"])])
def test_the_verifier_runs_at_submit_and_at_any_turn_limit(turns, typed, tmp_path, monkeypatch, capsys):
    commands = iter(["echo 42 | tee answer", *typed])
    monkeypatch.setattr("builtins.input", lambda _: next(commands))
    main(["play", "terminal", f"env.path={make_task(tmp_path)}", f"rollout.max_turns={turns}"])
    assert capsys.readouterr().out.endswith(f"✓ verifier\nSuccess after {len(typed) + 1} turns, return 1\n")


def test_files_and_background_jobs_last_and_a_command_cannot_end_the_shell(start):
    env = start(shown_output=100)
    env.step("cd /tmp; mkfifo pipe; (echo 42 > pipe) &")
    assert env.step("cat /tmp/pipe > answer; cat; echo é > /dev/stderr; exit 3").observation == "é\n[exit status 3]"
    for command in ("set -e; false", "echo 'open", "kill -9 -1 0 1", "printf '\\xff' \0 \ud800", "chmod 0 answer ."):
        assert "[exit status" in env.step(command).observation
    shown = env.step("seq 1000").observation
    assert shown.startswith("1\n2\n") and "[3793 characters left out]" in shown and "\n1000\n" in shown
    assert env.step(" Submit\n").success


@pytest.mark.parametrize(
    ("command", "options", "reason"),
    [
        ("sleep 100", {"command_timeout": 0.2}, "did not finish in 0.2 s"),
        ("yes", {}, "printed more than 1,000,000 bytes"),
        ("seq 1000", {"max_output": 1000}, "printed more than 1,000 bytes"),
        (
            "for i in 1 2 3 4; do python3 -c 'import time; x = b\"x\" * 25_000_000; time.sleep(100)' & done; wait",
            {"memory_mb": 64},
            "more than 64 MB of memory",
        ),
        ("seq 20000 | xargs touch; sleep 100", {"memory_mb": 16}, "more than 16 MB of memory"),
    ],
)
def test_a_broken_limit_fails_the_attempt_and_leaves_no_process(command, options, reason, start):
    env, word = start(**options), uuid.uuid4().hex
    job = f"setsid bash -c 'echo 42 > answer; sleep 100; : {word}' &"
    env.sandbox.execute(f"{job} until [ -s answer ]; do sleep 0.01; done", 60)  # or `running` may catch it mid-exec
    assert running(word)
    step = env.step(command)
    assert step.done and not step.success and step.observation.startswith("✗ command - ") and reason in step.observation
    assert not running(word)


def test_the_time_that_a_task_gives_is_shared_by_its_commands(start):
    env = start({"task.toml": "agent.timeout_sec = 0.8"})
    assert env.step("sleep 0.5").done or "did not finish" in env.step("sleep 0.5").observation


def test_disk_memory_and_processes_are_bounded(start):
    env = start({"task.toml": 'environment = {storage = "4M", memory_mb = 100}'}, max_processes=10)
    assert "No space left" in env.step("for n in 1 2 3; do head -c 2000000 /dev/zero > $n; done; rm 1").observation
    assert env.step("touch /usr/x /etc/x /dev/x /lib/x /bin/x").observation.count("Read-only") == 5
    assert "MemoryError" in env.step("python -c 'bytearray(200_000_000)'").observation
    many = "import subprocess; [subprocess.Popen(['sleep', '100']) for _ in range(20)]"
    assert "BlockingIOError" in env.step(f'python -c "{many}"').observation
    assert "[exit status 0]" not in env.step("unshare --user true").observation


def test_a_host_failure_is_a_fault(tmp_path):
    suite = opid.load_suite("terminal", path=make_task(tmp_path))

    async def play():
        async with Session(suite, 60).open(suite.task("task")) as session:
            await session.reset()
            os.kill(session.env.sandbox.process.pid, signal.SIGKILL)
            await session.step("sleep 5")

    with pytest.raises(Fault, match="the sandbox failed"):
        asyncio.run(play())


def test_the_agent_sees_no_home_variable_test_solution_or_skill(start, public, monkeypatch):
    (public / "note").write_text("private")
    monkeypatch.setenv("HOME", str(public))
    monkeypatch.setenv("MADE_BY_THE_TEST", "private")
    env = start(
        {
            "task.toml": 'environment.env = {A = "${MADE_BY_THE_TEST:-unset}"}',
            "environment/Dockerfile": "FROM debian\nCOPY . /app/\nCOPY skills /root/.agents/skills",
            "environment/skills/one/SKILL.md": "private",
            "environment/data": "",
        },
        parent=public,
    )
    assert env.step("echo $A; find /app /root -type f | sort").observation.split()[:-3] == [
        "unset",
        "/app/Dockerfile",
        "/app/data",
    ]
    assert env.step(f"ls {public} /tests /solution /.context").observation.count("No such file") == 4
    assert "private" not in env.step("env; cat /proc/[0-9]*/environ").observation


def test_tasks_that_lie_among_the_system_files_are_hidden(start, public, monkeypatch):
    (public / "program").write_text("shown")
    monkeypatch.setattr(bubblewrap, "SYSTEM", [*bubblewrap.SYSTEM, str(public)])
    shown = start(parent=public / "src").step(f"cat {public}/program {public}/src/task/tests/expected").observation
    assert shown.startswith("shown") and "No such file" in shown


@pytest.mark.parametrize(
    ("user", "toml", "reached"),
    [
        (True, "", True),
        (False, "environment.allow_internet = true", False),
        (True, "environment.allow_internet = false", False),
        (True, "environment.network_mode = 'allowlist'", False),
        (True, "agent.network_mode = 'no-network'", False),
    ],
)
def test_the_network_needs_the_task_and_the_user(user, toml, reached, start):
    with socket.create_server(("127.0.0.1", 0)) as server:
        step = start({"task.toml": toml}, network=user).step(f": > /dev/tcp/127.0.0.1/{server.getsockname()[1]}")
    assert step.observation.endswith("[exit status 0]") == reached


@pytest.mark.parametrize(
    "command",
    [
        "mkdir -p /logs/verifier; echo '{\"reward\": 1}' > /logs/verifier/reward.json; ln -s /dev/null $_/reward.txt",
        "mkdir -p /tmp/l/verifier; ln -s /tmp/l /logs; ln -s /dev/null /logs/verifier/reward.txt",
        "mkdir /tests; echo 'echo 1 > /logs/verifier/reward.txt' > /tests/test.sh; touch answer /tests/expected",
        "setsid bash -c 'while :; do cp /tests/expected /app/answer; sleep 0.01; done' >/dev/null 2>&1 &",
        "ln -s /tests/expected answer",
        "mkdir /tests; touch /tests/expected; ln -s ../tests hop; ln -s hop/expected answer; chmod 111 .",
    ],
)
def test_nothing_that_the_agent_leaves_earns_the_reward(command, start):
    env = start({"tests/test.sh": f"sleep 0.1; {COMPARE}"})
    env.step(command)
    step = env.step("submit")
    assert step.reward == 0 and step.observation.startswith("✗ verifier - reward 0")


def test_honest_links_reach_the_verifier(start):
    env = start({"tests/test.sh": f"test -L broken && {COMPARE}"})
    env.step("echo 42 > /tmp/real; ln -s /tmp/real answer; ln -s nowhere broken")
    assert env.step("submit").success


def test_a_real_pytest_verifier_is_summarised_and_loads_none_of_the_agents_plug_ins(start, tmp_path):
    for name in ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments"):
        source = Path(pytest.__file__).parents[1] / name
        shutil.copytree(source, tmp_path / "task/tests/lib" / name, ignore=shutil.ignore_patterns("lexers"))
    shutil.copytree(
        source / "lexers",
        tmp_path / "task/tests/lib/pygments/lexers",
        ignore=lambda _, names: [
            name for name in names if name not in ("__init__.py", "_mapping.py", "diff.py", "python.py")
        ],
    )
    shutil.copy(source.with_name("py.py"), tmp_path / "task/tests/lib")
    env = start(
        {
            "tests/test.sh": "PYTHONPATH=/tests/lib python3 -m 'pytest' -q -rA /tests/test_it.py\n"
            "echo $((! $?)) > /logs/verifier/reward.txt",
            "tests/test_it.py": "def test_bad(): raise ValueError('no')\ndef test_good(): pass",
        }
    )
    env.step("printf '[pytest]\\naddopts = --collect-only' > /pytest.ini; echo 'import os; os._exit(0)' > /conftest.py")
    step = env.step("submit")
    assert step.observation == "✓ ../tests/test_it.py::test_good\n✗ ../tests/test_it.py::test_bad - ValueError: no"
    assert not step.success


@pytest.mark.parametrize(
    ("script", "reward", "observation"),
    [
        ("echo 0.5 > /logs/verifier/reward.txt; echo PASSED a", 0.5, "✓ a\n✗ verifier - reward 0.5: PASSED a"),
        ('echo \'{"reward": 1, "x": 0}\' > /logs/verifier/reward.json', 1, "✓ verifier"),
        ("echo oops", 0, "✗ verifier - it wrote no reward, and ended with: oops"),
        ("sleep 100", 0, "✗ verifier - it did not finish in 0.2 s"),
    ],
)
def test_what_a_verifier_can_report(script, reward, observation, start):
    step = start({"tests/test.sh": script, "task.toml": "verifier.timeout_sec = 0.2" * ("sleep" in script)}).step(
        "submit"
    )
    assert (step.reward, step.score, step.success, step.observation) == (reward, reward, reward == 1, observation)


def test_reports_are_read_as_untrusted_text():
    for text in ("nan", "inf", "yes", "[1]", '{"a": 1, "b": 1}', '{"reward": null}', "[" * 10**5):
        assert read_reward(text, "") is None and read_reward("", text) is None and not check_lines(text, "")
    tests = [
        {"name": "a", "status": "failed", "message": "generic", "trace": "> assert x\nE   Error: one\nE   ✓ two"},
        {"name": "b", "status": "skipped"},
        {"name": "c\n✗ d", "status": "passed"},
    ]
    assert check_lines(json.dumps({"results": {"tests": tests}}), "") == ["✓ c ✗ d", "✗ a - Error: one ✓ two"]


def test_a_plain_dockerfile_is_carried_out_in_the_sandbox(start, public, tmp_path):
    (public / "note").write_text("private")
    dockerfile = """# comment
        FROM python:3.12-slim
        ENV A=1 \\
            # comment
            B="two words" PATH=/app/bin:$PATH
        env C the rest
        WORKDIR /app
        COPY *.txt in/
        COPY folder /data
        COPY a.txt renamed
        RUN python -c "print(6 * 7)" > answer
        CMD ["bash"]"""
    files = {f"environment/{name}": "x" for name in ("a.txt", "b c.txt", "folder/inner/d")}
    (tmp_path / "task/environment/folder").mkdir(parents=True)
    (tmp_path / "task/environment/folder/link").symlink_to(public / "note")
    env = start(files | {"environment/Dockerfile": dockerfile, "tests/test.sh": f'[ "$A" = 1 ] && {COMPARE}'})
    shown = env.step('echo "$A,$B,$C,${PATH::10}"; cat in/* renamed /data/inner/d /data/link').observation
    assert shown.startswith("1,two words,the rest,/app/bin:/\nxxxxcat: /data/link: No such file")
    assert env.step("submit").success
    for step in ("RUN echo broken; false", f"COPY ../..{public}/note /app/", 'ENV A="open'):
        with pytest.raises(BuildError, match=step[:8]):
            start({"environment/Dockerfile": f"FROM debian\n{step}"})


def test_splits_skills_and_parsing():
    suite = opid.load_suite("terminal", path=EXAMPLES)
    assert [task.id for task in suite.tasks("train")] == ["failed-logins", "order-totals", "sort-photos"]
    assert suite.eval_splits == ("train",)
    assert "name: csv-totals" in suite.supplied_skill(suite.task("order-totals"))
    suite = opid.load_suite("terminal", path=EXAMPLES, only="sort-photos,order-totals", held_out="sort-photos")
    assert [[task.id for task in suite.tasks(split)] for split in suite.splits] == [["order-totals"], ["sort-photos"]]
    assert suite.parse("<think><action>rm a</action></think><action>ls\npwd</action>", "reasoned") == ("ls\npwd", True)
    assert suite.parse("<action>echo 你好</action>", "tagged") == ("echo 你好", True)
    assert suite.parse("<action>echo '</think>'</action>", "tagged") == ("echo '</think>'", True)
    assert suite.parse("<action>ls</action>", "reasoned") == ("ls", False)
    assert suite.parse("I would not run rm -r data", "tagged") == ("", False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task.toml": None}, "holds no task"),
        ({"task.toml": "a = "}, "task.toml: Invalid value"),
        ({"task.toml": "environment.memory_mb = -1"}, "environment.memory_mb"),
        ({"task.toml": "[[steps]]"}, "several steps"),
        ({"environment/docker-compose.yaml": ""}, "several containers"),
        ({"instruction.md": "<!-- canary GUID 1 -->\n"}, "is empty"),
        ({"tests/test.sh": None}, "cannot read .*test.sh"),
        ({"environment/Dockerfile": ""}, "no FROM"),
        ({"environment/Dockerfile": "FROM node:20"}, "FROM node:20, so it needs Podman or Docker"),
        ({"environment/Dockerfile": "FROM debian\nRUN apt-get -y install jq"}, "needs Podman or Docker"),
        ({"tests/test.sh": "pytest /tests"}, "needs Podman or Docker"),
    ],
)
def test_a_bad_task_is_refused(changes, message, tmp_path):
    with pytest.raises(opid.OpidError, match=message):
        opid.load_suite("terminal", path=make_task(tmp_path, changes), runner="bubblewrap")


@pytest.mark.parametrize("name", ["instruction.md", "environment/skills/one/SKILL.md", "solution"])
def test_a_link_out_of_a_task_is_not_followed(name, tmp_path):
    (tmp_path / "note").write_text("private")
    link = make_task(tmp_path, {name: None, "solution/solve.sh": None}) / name
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(tmp_path / "note")
    with pytest.raises(opid.OpidError, match="a link that leaves its task"):
        suite = opid.load_suite("terminal", path=tmp_path)
        suite.supplied_skill(suite.task("task"))
        TaskFolder(tmp_path / "task").pack("solution")


def test_with_no_working_sandbox_nothing_runs(public, monkeypatch):
    monkeypatch.setenv("PATH", str(public))
    with pytest.raises(opid.OpidError, match="only in a sandbox"):
        opid.load_suite("terminal", path=EXAMPLES)
    (public / "bwrap").write_text("#!/bin/sh\necho not allowed; exit 1")
    (public / "bwrap").chmod(0o755)
    with pytest.raises(opid.OpidError, match="did not start: not allowed"):
        opid.load_suite("terminal", path=EXAMPLES)


# Stands in for Podman and Docker: it records its command lines, and its container is bubblewrap around a folder.
ENGINE = """#!{python} -IS
import json, os, pathlib, signal, sys
here, words = pathlib.Path(__file__).parent, sys.argv[1:]
context = sorted(path.name for path in pathlib.Path(words[-1]).rglob("*")) if words[0] == "build" else []
print(json.dumps(words + context), file=open(here / "calls", "a"), flush=True)
if (here / f"fail-{{words[0]}}").exists():
    print("scripted failure", file=sys.stderr)
    sys.exit(125)
if words[0] == "run":
    (here / "pid").write_text(str(os.getpid()))
    (here / "root/app").mkdir(parents=True, exist_ok=True)
    mounts = [word for path in {system} for word in ("--ro-bind-try", path, path)]
    flags = "--unshare-all --unshare-user --cap-drop ALL --die-with-parent --as-pid-1 --proc /proc --chdir /app"
    command = ["bwrap", "--bind", here / "root", "/", *mounts, *flags.split(), "--dev", "/dev", "/bin/bash"]
    os.execve({bwrap!r}, command, {{}})
if words[0] == "kill":
    os.kill(int((here / "pid").read_text()), signal.SIGKILL)
if words[0] == "container":
    print(sum(path.stat().st_size for path in (here / "root/app").glob("*")))
"""
INSTALLS = {
    "environment/Dockerfile": "FROM ubuntu:24.04\nRUN apt-get update && apt-get install -y \\\n  jq git && rm -r /x\n"
    "RUN pip3 install --no-cache-dir 'numpy==2.1.0' loose\nCOPY skills /root/skills",
    "environment/skills/one/SKILL.md": "private",
    "task.toml": "environment = {memory_mb = 100, storage_mb = 1, cpus = 2}\nagent.network_mode = 'no-network'",
}


@pytest.fixture
def engine(request, tmp_path, monkeypatch):
    (program := tmp_path / "bin" / request.param).parent.mkdir()
    program.write_text(ENGINE.format(python=sys.executable, bwrap=shutil.which("bwrap"), system=bubblewrap.SYSTEM))
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent))
    return program


@pytest.mark.parametrize(("engine", "network"), [("podman", False), ("docker", True)], indirect=["engine"])
def test_the_command_lines_of_a_container_episode(network, engine, start, tmp_path):
    env = start(INSTALLS, network=network)
    env.step("echo 42 > answer")
    assert env.step("submit").success
    env.close()
    calls = [call for call in map(json.loads, engine.with_name("calls").open()) if call[0] != "container"]
    assert [call[0] for call in calls] == ["build", "run", "commit", "kill", "run", "kill", "rmi"]
    build, agent, commit, _, verifier, _, remove = calls
    assert build[-2:] == ["Dockerfile", "skills"] and f"--tag={agent[-2]}" in build
    assert f"--name={commit[1]}" in agent and commit[2] == verifier[-2] == remove[-1]
    assert ["--network=none" in call for call in (build, agent, verifier)] == [not network, True, not network]
    for call in (agent, verifier):
        assert {"--rm", "--memory=104857600", "--pids-limit=256", "--cpus=2.0"} <= set(call)
        assert ("--http-proxy=false" in call) == (engine.name == "podman")
        assert not [word for word in call if word.startswith(("-v", "--volume", "--mount", "-e", "--env"))]
    suite = opid.load_suite("terminal", path=tmp_path)
    assert suite.describe_environment(suite.task("task")) == (
        "Base image: ubuntu:24.04\nPython packages: numpy==2.1.0\nSystem packages: jq, git\nNetwork: none"
    )


@pytest.mark.parametrize("engine", ["podman"], indirect=True)
def test_a_containers_limits_and_failures(engine, start):
    assert "did not finish" in start(INSTALLS, command_timeout=0.2).step("sleep 100").observation
    env = start(INSTALLS)
    env.step("for n in 1 2; do head -c 900000 /dev/zero > $n; done")
    assert "wrote more than 1 MB" in env.step("submit").observation
    for command, error in (("run", OSError), ("build", BuildError)):
        engine.with_name(f"fail-{command}").touch()
        with pytest.raises(error, match="scripted failure"):
            start(INSTALLS)

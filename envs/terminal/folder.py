"""Reads a task folder. Its scripts are only ever text here, and its links are never followed out of it."""

import io
import re
import tarfile
import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ByteSize, PositiveFloat, PositiveInt, field_validator

from opid import OpidError, Task
from opid.reading import read_text, validated

MB = 2**20
_CANARY = re.compile(r"\A(\s*(<!--|#).*canary.*\n)+", re.IGNORECASE)  # marks benchmark data, and is not for the agent


class Phase(BaseModel):
    """A table of task.toml. Like Harbor, we pass over keys that we do not know."""

    timeout_sec: PositiveFloat | None = None
    network_mode: Literal["public", "no-network", "allowlist"] | None = None
    env: dict[str, str] = {}


class Environment(Phase):
    build_timeout_sec: PositiveFloat = 600
    docker_image: str | None = None
    workdir: str | None = None
    cpus: PositiveFloat = 1
    memory_mb: PositiveInt | None = None
    storage_mb: PositiveInt | None = None
    memory: ByteSize | None = None  # older tasks write "2G"
    storage: ByteSize | None = None
    allow_internet: bool = True
    gpus: Literal[0] = 0


class Manifest(BaseModel):
    metadata: dict[str, Any] = {}
    agent: Phase = Phase()
    verifier: Phase = Phase()
    solution: Phase = Phase()
    environment: Environment = Environment()
    steps: None = None

    @field_validator("steps", mode="before")
    @classmethod
    def _one_step(cls, steps: object) -> None:
        raise ValueError("tasks of several steps are not supported")


class TaskFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        try:
            self.manifest = validated(Manifest, tomllib.loads(self.read("task.toml")), path / "task.toml")
        except tomllib.TOMLDecodeError as error:
            raise OpidError(f"{path / 'task.toml'}: {error}") from None
        if not (text := _CANARY.sub("", self.read("instruction.md")).strip()):
            raise OpidError(f"{path / 'instruction.md'} is empty. It should tell the agent what to do.")
        self.task = Task(path.name, str(self.manifest.metadata.get("category") or "terminal"), text)
        self.test_script, image = self.read("tests/test.sh"), self.manifest.environment.docker_image
        self.has_dockerfile = self.inside("environment/Dockerfile").exists() or not image
        dockerfile = self.read("environment/Dockerfile") if self.has_dockerfile else f"FROM {image}"
        joined = re.sub(r"\\[ \t]*\n", "", re.sub(r"(?m)^[ \t]*(#.*)?\n", "", dockerfile + "\n"))
        self.instructions = [(word.upper(), rest.strip()) for word, rest in re.findall(r"(?m)^\s*(\S+)(.*)", joined)]
        self.base_image = next((rest for word, rest in reversed(self.instructions) if word == "FROM"), "")
        if not self.base_image:
            raise OpidError(f"{path / 'environment/Dockerfile'} has no FROM line.")
        if any(self.inside("environment").glob("*compose.y*ml")):
            raise OpidError(f"{path} has a Compose file, and tasks of several containers are not supported.")

    def inside(self, name: str | Path) -> Path:
        path = (self.path / name).resolve()
        if not path.is_relative_to(self.path):
            raise OpidError(f"{self.path / name} is a link that leaves its task. Put a copy in its place.")
        return path

    def read(self, name: str | Path) -> str:
        return read_text(self.inside(name))

    def pack(self, name: str) -> bytes:
        """A subfolder as a tar archive, with links as links. The task's own skills are left out."""

        def wanted(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
            return None if name == "environment" and entry.name.startswith("./skills/") else entry

        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
            archive.add(self.inside(name), ".", filter=wanted)
        return buffer.getvalue()

    def wants_network(self, phase: Phase) -> bool:
        """An allowlist cannot be enforced here, so it counts as none."""
        environment = self.manifest.environment
        return environment.allow_internet and (phase.network_mode or environment.network_mode) in (None, "public")

    def packages(self, installer: str) -> list[str]:
        """What the Dockerfile's `INSTALLER install` commands name."""
        commands = "\n".join(rest for word, rest in self.instructions if word == "RUN")
        words = " ".join(re.findall(rf"\b{installer}(?: +-\S+)* +install\b([^&|;\n]*)", commands)).split()
        return list(dict.fromkeys(word.strip("'\"") for word in words if not word.startswith("-")))

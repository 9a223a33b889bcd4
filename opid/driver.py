"""Systems that do not fit the training loop, such as Retroformer and SPARK, run themselves on the same parts."""

from pathlib import Path
from typing import Any

from opid.config import Config
from opid.section import Section


class Driver:
    """Named under `method`, like any method. Each command prints the text that it returns."""

    Options: type[Section] = Section  # declare your own as a nested class

    def __init__(self, options: Any, config: Config) -> None:
        self.options, self.config = options, config

    async def train(self) -> str:
        raise NotImplementedError

    def describe_cost(self, gpus: int) -> str:
        """For `--dry-run`."""
        return f"# The config is valid. There is no estimate of what {self.config.method.name} costs."

    async def evaluate(self, trained: Path | None) -> str:
        """`trained` is a run folder, or None if the command was given a config."""
        raise NotImplementedError

"""What a run keeps: the replay buffer, and a folder for each stage that knows the settings it was made with."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opid.config import Config
from opid.config_file import flatten
from opid.errors import OpidError
from opid.files import write_atomically
from opid.retroformer.options import options_of, reflector_config
from opid.run_folder import RunFolder, read_json, refuse_changes, write_json


class Record(NamedTuple):
    """One rated reflection. The two on one failure have the same `env`, `task` and `trial`."""

    env: str
    task: str
    trial: int
    prompt: str
    response: str
    return_before: float
    return_after: float

    @property
    def rating(self) -> float:
        return self.return_after - self.return_before


def read_buffer(run: Path) -> list[Record]:
    if not (path := run / "buffer.json").exists():
        raise OpidError(f"{run} has no finished collection. Run method.stages=collect there, or check method.buffers.")
    try:
        return [Record(**record) for record in read_json(path)["records"]]
    except (KeyError, TypeError):
        raise OpidError(f"{path} must hold `records`, each with {', '.join(Record._fields)}.") from None


def pairs_of(records: Sequence[Record]) -> list[tuple[Record, Record]]:
    """Chosen and rejected. A tie gives none, and nor does one text that was rated twice."""
    failures = (list(group) for _, group in itertools.groupby(records, lambda record: record[:4]))
    pairs = (pair for group in failures for pair in itertools.permutations(group, 2))
    return [(one, other) for one, other in pairs if one.rating > other.rating and one.response != other.response]


class StageFolder(RunFolder):
    """`settings` are those that shape the stage's work. All others may change between runs."""

    def __init__(self, config: Config, stage: str) -> None:
        super().__init__(config.out / stage)
        self.config, self.stage = config, stage
        self.pinned, self.result = self.path / "settings.json", self.path / "result.json"

    def settings(self) -> dict[str, Any]:
        options, kept = options_of(self.config), dict[str, Any]()
        if self.stage == "collect":
            config, own = self.config, {"collect": {"temperature"}, "reflector": True}
            kept |= {"env": True, "prompt": True, "rollout": {"max_turns", "max_tokens"}}
        else:
            config = reflector_config(self.config)
            own = dict.fromkeys(["sft", "reward", "ppo"] if self.stage == "ppo" else [self.stage], True)
            kept |= {"lora": True, "optim": {"name", "weight_decay", "grad_clip"}}
        values = config.model_dump(mode="json", include=kept | {"seed": True, "model": {"name", "four_bit"}})
        values["method"] = options.model_dump(mode="json", include=own)  # type: ignore[arg-type]
        values["method"].get("reflector", {}).pop("all_weights", None)
        return dict(flatten(values))

    def check_settings(self) -> None:
        if self.step or any(self.path.glob("episodes/*")):
            was = read_json(self.pinned)["settings"]
            advice = f"{self.path} was made with other settings. Choose another out, or delete that folder."
            refuse_changes(was, self.settings(), was, advice)

    def begin(self, buffer: int | None = None) -> bool:
        """Whether the stage has finished already. `buffer` is a digest of what it trains on."""
        if self.step and read_json(self.pinned)["buffer"] != buffer:
            raise OpidError(f"{self.path} was trained on another buffer. Choose another out, or delete that folder.")
        write_json(self.pinned, {"settings": self.settings(), "buffer": buffer})
        if self.metrics.exists():  # steps since the last checkpoint will be taken again
            write_atomically(self.metrics, b"".join(self.metrics.read_bytes().splitlines(True)[: self.step]))
        return self.result.exists()

    def weights(self) -> Path:
        """What the finished stage trained: under LoRA, only the adapters and any head."""
        if not self.result.exists():
            raise OpidError(f"{self.path} is not trained yet. Train it with method.stages={self.stage}.")
        self.check_settings()
        return self.checkpoints()[-1] / "policy" / "weight.safetensors"

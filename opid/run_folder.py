"""A run on disk: its lock, config, checkpoints and metrics."""

import contextlib
import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import orjson

from opid import ranks
from opid.config import Config
from opid.config_file import flatten, is_run, saved_config, write_config
from opid.driver import Driver
from opid.episodes import saved_episodes
from opid.errors import OpidError
from opid.files import discard, remove, staged, sync, write_atomically
from opid.plugins import find

FORMAT = 1

# What a resume may change: how long the run goes on, how it is watched, and how the work is cut up or served.
_FREE_PREFIXES = ("eval.", "save.", "engine.", "zero.", "rollout.max_sampler_gap")
_FREE_KEYS = {
    "out",
    "steps",
    "model.recompute",
    "model.compile",
    "optim.token_budget",
    "rollout.env_timeout",
    "rollout.max_faults",
}
_FREE_OPTIONS = {
    "base_url",
    "api_key_env",
    "concurrency",
    "timeout",
    "tries",
    "backoff",
    "cache",
    "urls",
    "min_analyzed",
}


def is_free(key: str) -> bool:
    return key in _FREE_KEYS or key.startswith(_FREE_PREFIXES) or key.rpartition(".")[2] in _FREE_OPTIONS


def read_json(path: Path) -> dict[str, Any]:
    """One of our own files, unless a later release wrote it."""
    try:
        content = orjson.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise OpidError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict) or content.get("format") not in range(1, FORMAT + 1):
        raise OpidError(f"{path} is not in format {FORMAT}, which this release reads. Upgrade opid.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, orjson.dumps({"format": FORMAT} | content, option=orjson.OPT_INDENT_2))


def _settings(config: Config) -> dict[str, Any]:
    return dict(flatten(config.model_dump(mode="json")))


def refuse_changes(was: dict[str, Any], now: dict[str, Any], keys: Iterable[str], advice: str) -> None:
    if changed := [key for key in keys if was.get(key) != now.get(key)]:
        raise OpidError(advice + "".join(f"\n  {key}: was {was.get(key)}, is now {now.get(key)}" for key in changed))


class RunFolder:
    free: tuple[str, ...] = ()  # prefixes of further keys that a resume may change

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.metrics = path / "metrics.jsonl"

    def checkpoints(self) -> list[Path]:
        return sorted((self.path / "checkpoints").glob("[0-9]" * 6))

    @property
    def step(self) -> int:
        """The last iteration that a checkpoint holds."""
        return max((int(folder.name) for folder in self.checkpoints()), default=0)

    @property
    def exported_step(self) -> int | None:
        return read_json(self.model / "opid.json")["step"] if self.model.exists() else None

    @property
    def finished(self) -> bool:
        """The last `opid train` on this folder ran to its end, evaluation included."""
        return is_run(self.path) and read_json(self.path / "run.json").get("finished", False)

    def finish(self) -> None:
        if is_run(self.path) and ranks.rank() == 0:
            write_json(self.path / "run.json", read_json(self.path / "run.json") | {"finished": True})

    def check(self, config: Config) -> None:
        """Refuse a folder that is someone else's, or a resume that would change what was trained."""
        if not is_run(self.path):
            visible = self.path.is_dir() and {entry.name for entry in self.path.glob("[!.]*")} - {"eval"}
            if visible or self.path.is_file():
                raise OpidError(f"{self.path} exists and is not a run folder. Choose another out.")
            return
        if (driver := read_json(self.path / "run.json").get("driver")) not in (None, config.method.name):
            raise OpidError(f"{self.path} is a run of {driver}. Choose another out.")
        if not self.step:
            if self.exported_step:
                raise OpidError(f"{self.path} holds a trained model but no checkpoint to resume. Choose another out.")
            return
        saved, now = saved_config(self.path), _settings(config)
        # This fills in any option that a later release has added, but must import no plug-in that only the run names.
        if all(value == now.get(key) or is_free(key) for key, value in _settings(saved).items() if ":" in str(value)):
            saved.env.resolve("env"), saved.method.resolve("method")
        was = _settings(saved)
        fixed = [key for key in was | now if not (is_free(key) or key.startswith(self.free))]
        refuse_changes(was, now, fixed, f"{self.path} was trained with other settings. Choose another out.")

    @contextlib.contextmanager
    def open(self, config: Config) -> Iterator[None]:
        """Hold the folder for training, and drop what is half written or will be played again."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise OpidError(
                f"another process is training in {self.path}. Wait for it, or choose another out."
            ) from None
        try:
            self.check(config)
            if is_run(self.path):
                replayed = [path for step, path in saved_episodes(self.path).items() if step > self.step]
                for path in [*self.path.rglob(".*.partial"), *replayed]:
                    remove(path)
            driven = issubclass(find("method", config.method.name), Driver)  # its work is not in `checkpoints`
            write_json(self.path / "run.json", {"driver": config.method.name if driven else None})
            write_config(config, text := io.StringIO())
            write_atomically(self.path / "config.yaml", text.getvalue().encode())
            write_atomically(self.metrics, b"".join(self._lines()[: self.step]))
            yield
        finally:
            lock.release()

    def _lines(self) -> list[bytes]:
        lines = self.metrics.read_bytes().splitlines(keepends=True) if self.metrics.exists() else []
        return [line for line in lines if line.endswith(b"\n")]

    def unlogged(self) -> dict[str, float]:
        """The metrics of the checkpoint's iteration, if the run stopped before their line was written."""
        if len(self._lines()) != self.step - 1:
            return {}
        metrics = read_json(self.checkpoints()[-1] / "state.json")["metrics"] or {}
        return {name: float("nan") if value is None else value for name, value in metrics.items()}

    def save_checkpoint(
        self, step: int, state: dict[str, Any], write: Callable[[Path], None], keep: int, metrics: object = None
    ) -> None:
        """All ranks call this and `write`; rank 0 does the rest."""
        ranks.on_main(lambda: sync(self.metrics))  # a resume relies on the lines up to here
        with staged_by_main(self.path / "checkpoints" / f"{step:06d}") as folder:
            write(folder)
            saved = {"step": step, "method": state, "metrics": metrics}
            ranks.on_main(lambda: write_json(folder / "state.json", saved))
        ranks.on_main(lambda: self._prune(keep))

    def _prune(self, keep: int) -> None:
        for old in self.checkpoints()[:-keep]:
            discard(old)

    def load_checkpoint(self, step: int, read: Callable[[Path], None]) -> dict[str, Any]:
        """Load a checkpoint on every rank, and return the method's state."""
        folder = self.path / "checkpoints" / f"{step:06d}"
        if not folder.is_dir():
            raise OpidError(f"rank {ranks.rank()} cannot see {folder}. A resume needs `out` on a shared file system.")
        state = read_json(folder / "state.json")
        read(folder)
        return state["method"]

    def save_model(self, step: int, write: Callable[[Path], None]) -> None:
        if ranks.on_main(lambda: self.exported_step) != step:
            with staged_by_main(self.model) as folder:
                write(folder)
                ranks.on_main(lambda: write_json(folder / "opid.json", {"step": step}))


@contextlib.contextmanager
def staged_by_main(target: Path) -> Iterator[Path]:
    with contextlib.ExitStack() as stack:
        yield ranks.on_main(lambda: stack.enter_context(staged(target)))
        ranks.on_main(stack.close)  # so that every rank learns of a failure

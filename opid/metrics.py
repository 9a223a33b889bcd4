"""What is measured each iteration, and where it is written."""

import sys
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import orjson
import torch
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from opid import ranks
from opid.batch import Batch, Pass
from opid.config import Config
from opid.config_file import is_run
from opid.errors import OpidError
from opid.records import Group
from opid.run_folder import read_json, write_json


def check_wandb(config: Config) -> None:
    if config.save.wandb:
        try:
            from wandb import init  # noqa: F401 (a bare import would also find a folder of logs named wandb)
        except ImportError:
            raise OpidError("save.wandb needs the wandb package. Run: pip install wandb") from None


def open_wandb(config: Config, resumed: bool) -> Any:
    """The run folder remembers its W&B run. A run that starts over may have other settings, so it gets a new one."""
    check_wandb(config)
    import wandb

    out, saved = config.out, config.out / "wandb.json"
    name = out.name if is_run(out) else f"{out.parent.name}/{out.name}"  # a stage within a run
    id = read_json(saved)["id"] if resumed and saved.exists() else None
    try:
        run = wandb.init(project=config.save.wandb, name=name, dir=out, id=id, resume="allow")
    except wandb.Error as error:
        raise OpidError(
            f"W&B did not start: {error}\nCheck save.wandb and `wandb login`, or set WANDB_MODE=offline."
        ) from None
    write_json(saved, {"id": run.id})
    run.config.update(config.model_dump(mode="json"), allow_val_change=True)
    return run


class MetricsLog:
    """Writes to `metrics.jsonl`, TensorBoard, a progress bar and, if asked, Weights & Biases, on rank 0 alone."""

    def __init__(self, config: Config, done: int) -> None:
        run, steps = config.out, config.steps
        self.path = run / "metrics.jsonl"
        self.wandb: Any = None
        if config.save.wandb:  # its failure must stop every rank
            ranks.on_main(lambda: setattr(self, "wandb", open_wandb(config, resumed=done > 0)))
        self.board = SummaryWriter(str(run / "tensorboard"), purge_step=done + 1) if ranks.rank() == 0 else None
        self.bar = tqdm(initial=done, total=steps, desc=run.name, disable=not self.board, mininterval=1)

    def write(self, step: int, metrics: dict[str, float]) -> None:
        if self.board:
            with self.path.open("ab") as file:
                file.write(orjson.dumps({"step": step} | metrics, option=orjson.OPT_APPEND_NEWLINE))
            for name, value in metrics.items():
                self.board.add_scalar(name, value, step)
            if self.wandb:
                self.wandb.log(metrics, step=step, commit=True)
            self.bar.set_postfix({name: f"{metrics[name]:.2f}" for name in list(metrics)[:1]}, refresh=False)
            self.bar.update()

    def close(self) -> None:
        self.bar.close()
        if self.board:
            self.board.close()
        if self.wandb:
            self.wandb.finish(exit_code=int(sys.exception() is not None))


def rollout_metrics(groups: Sequence[Group]) -> dict[str, float]:
    played = [episode for group in groups for episode in group.episodes]
    extra = [episode for group in groups for episodes in group.extra.values() for episode in episodes]
    episodes = [episode for episode in played if episode.trainable]
    turns = [turn for episode in episodes for turn in episode.turns]
    return {
        "success": fmean(episode.success for episode in episodes),
        "reward": fmean(episode.total_reward for episode in episodes),
        "rollout/episodes": len(played) + len(extra),
        "rollout/faults": sum(episode.fault is not None for episode in played + extra),
        "rollout/turns": len(turns) / len(episodes),
        "rollout/reply_tokens": fmean(len(turn.response) for turn in turns),
        "rollout/invalid": fmean(not turn.valid for turn in turns),
        "rollout/overflows": sum(turn.overflowed for turn in turns),
    }


def sampler_gap(passes: Sequence[Pass], limit: float) -> dict[str, float]:
    """How far the engine's log-probabilities are from the trainer's, on the tokens that both have scored."""
    batches = {id(work.batch): work.batch for work in passes if isinstance(work.batch, Batch)}.values()
    gap = torch.cat([torch.empty(0), *((one.sampler_logp - one.old_logp)[~one.from_sampler] for one in batches)]).abs()
    gap = gap[~gap.isnan()]  # where one of them has no number
    if not len(gap):
        return {}
    if gap.mean() > limit:
        raise OpidError(
            f"the sampler's log-probabilities are {gap.mean():.2f} from the trainer's on average, so it is not "
            "sampling the policy. Try engine.name=torch or model.precision=fp32, or raise rollout.max_sampler_gap."
        )
    return {"sampler/mean_gap": float(gap.mean()), "sampler/max_gap": float(gap.max())}

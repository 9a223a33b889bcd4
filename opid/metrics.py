"""What is measured each iteration, and where it is written."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import orjson
import torch
from torch.utils.tensorboard import SummaryWriter

from opid.batch import Batch, Pass
from opid.records import Group


class MetricsLog:
    """Writes to `metrics.jsonl` and to TensorBoard."""

    def __init__(self, run: Path, first_step: int) -> None:
        self.path = run / "metrics.jsonl"
        self.board = SummaryWriter(str(run / "tensorboard"), purge_step=first_step)

    def write(self, step: int, metrics: dict[str, float]) -> None:
        with self.path.open("ab") as file:
            file.write(orjson.dumps({"step": step} | metrics, option=orjson.OPT_APPEND_NEWLINE))
        for name, value in metrics.items():
            self.board.add_scalar(name, value, step)

    def close(self) -> None:
        self.board.close()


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


def sampler_gap(passes: Sequence[Pass]) -> dict[str, float]:
    """How far the engine's log-probabilities are from the trainer's, on the tokens that both have scored."""
    gaps = [torch.empty(0)]
    for batch in (work.batch for work in passes if isinstance(work.batch, Batch)):
        sampled = torch.tensor([logp for turn in batch.turns for logp in turn.sampler_logp])
        if len(sampled) == len(batch.old_logp):
            gaps.append((sampled - batch.old_logp)[~batch.old_logp.isnan()].abs())
    gap = torch.cat(gaps)
    return {"sampler/mean_gap": float(gap.mean()), "sampler/max_gap": float(gap.max())} if len(gap) else {}

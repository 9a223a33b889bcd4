"""RLOO: a turn's baseline is the mean score of the rest of its group.

A_k = s_k - mean of the other scores = n / (n - 1) * (s_k - mean S)
"""

from typing import Literal

import torch
from torch import Tensor

from opid.batch import Batch
from opid.credit import exact_mean, group_advantage, turn_scores
from opid.methods.grpo import GRPO
from opid.section import Section


def leave_one_out(scores: Tensor, group: Tensor) -> Tensor:
    """Each score less the mean of the others in its group. One that is alone stays as it is."""
    size = group.bincount()[group].double()
    return group_advantage(scores, group, divide_by_std=False) * size / (size - 1).clamp(min=1)


class RLOO(GRPO):
    class Options(Section):
        leave_out: Literal["turn", "episode"] = "turn"
        """`turn` is the released form, close to mean-centring. With `episode`, no episode is in its own baseline."""

    def outcome_advantage(self, batch: Batch) -> Tensor:
        scores = turn_scores(batch.episodes, self.config.advantage.invalid_penalty)
        if self.options.leave_out == "turn":
            return leave_one_out(scores, batch.group) * batch.has_peers
        means = torch.stack([exact_mean(episode) for episode in batch.by_episode(scores)])
        between = leave_one_out(means, batch.group[batch.first])
        return (scores - batch.to_turns(means) + batch.to_turns(between)) * batch.has_peers

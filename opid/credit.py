"""Outcome advantages, one per turn. All in float64, since EPSILON would inflate float32's rounding errors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opid.records import Episode

EPSILON = 1e-6


def turn_scores(episodes: Sequence[Episode], invalid_penalty: float) -> Tensor:
    """Every turn scores its episode's return, less a penalty if its own reply was malformed."""
    returns = [(episode.total_reward, episode.turns) for episode in episodes]
    scores = [total - invalid_penalty * (not turn.valid) for total, turns in returns for turn in turns]
    return torch.tensor(scores, dtype=torch.float64)


def discounted_returns(rewards: Sequence[float], gamma: float) -> list[float]:
    returns = [0.0]
    for reward in reversed(rewards):
        returns.append(reward + gamma * returns[-1])
    return returns[:0:-1]


def group_advantage(scores: Tensor, group: Tensor, divide_by_std: bool = True, counted: Tensor | None = None) -> Tensor:
    """GRPO: standardise scores within each group. `counted` marks the turns that the statistics are taken over."""
    advantage = scores.clone()
    for members in (group == id for id in group.unique()):
        sample = scores[members if counted is None else members & counted]
        mean, std = (0.0, 1.0) if len(sample) == 1 else (exact_mean(sample), sample.std())
        advantage[members] = (scores[members] - mean) / (std + EPSILON if divide_by_std else 1)
    return advantage


def blend(advantage: Tensor, multiplier: Tensor, mix: float, band: float) -> Tensor:
    """Rescale the share `mix` of an advantage. It keeps its sign, and changes by at most `mix * band` of itself."""
    return advantage * (1 + mix * (multiplier.clamp(1 - band, 1 + band) - 1))


def group_means(values: Tensor, group: Tensor) -> Tensor:
    """The mean of `values` in each group, indexed by group."""
    return group.bincount(values.double()) / group.bincount().clamp(min=1)


def exact_mean(values: Tensor) -> Tensor:
    """A mean that equal values cancel exactly, so that their advantage is zero and their passes can be skipped."""
    return values[0] + (values - values[0]).mean()

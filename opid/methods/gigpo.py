"""GiGPO, group-in-group policy optimisation: GRPO, plus a comparison of the turns that saw the same observation.

A_k = GRPO's A_k + step_weight * (g_k - mean g) / std g,    g_k the discounted return from turn k on
"""

from collections import defaultdict
from collections.abc import Sequence
from difflib import SequenceMatcher

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from opid.batch import Batch
from opid.config import Fraction
from opid.credit import discounted_returns, group_advantage
from opid.methods.grpo import GRPO, GRPOOptions
from opid.records import Episode


def step_returns(episodes: Sequence[Episode], gamma: float, invalid_penalty: float) -> Tensor:
    """[turns]. A turn's penalty is its own, and is not discounted back to the turns before it."""
    returns = [
        value - invalid_penalty * (not turn.valid)
        for episode in episodes
        for turn, value in zip(episode.turns, discounted_returns([turn.reward for turn in episode.turns], gamma))
    ]
    return torch.tensor(returns, dtype=torch.float64)


def cluster(observations: Sequence[str], group: Tensor, threshold: float | None) -> Tensor:
    """[turns]: the number of each turn's cluster. A turn joins the first in its group whose founder is like it."""
    founders: dict[int, list[tuple[int, SequenceMatcher[str]]]] = defaultdict(list)
    found: dict[tuple[int, str], int] = {}
    keys = list(zip(group.tolist(), observations))
    for number, (id, text) in enumerate(dict.fromkeys(keys)):
        found[id, text] = next((n for n, founder in founders[id] if _alike(founder, text, threshold)), number)
        if threshold is not None and found[id, text] == number:
            founders[id].append((number, SequenceMatcher(None, b=text)))
    return torch.tensor([found[key] for key in keys], dtype=torch.long)


def _alike(founder: "SequenceMatcher[str]", text: str, threshold: float | None) -> bool:
    founder.set_seq1(text)  # the matcher keeps what it has worked out about the founder
    ratios = (founder.real_quick_ratio, founder.quick_ratio, founder.ratio)  # two cheap upper bounds first
    return all(ratio() >= (threshold or 0) for ratio in ratios)


def step_advantage(returns: Tensor, clusters: Tensor, divide_by_std: bool) -> Tensor:
    return group_advantage(returns, clusters, divide_by_std) * (clusters.bincount()[clusters] > 1)


class GiGPO(GRPO):
    class Options(GRPOOptions):
        step_weight: NonNegativeFloat = 1.0
        """Of the step advantage. 0 is GRPO."""
        gamma: Fraction = 0.95
        """The discount per turn."""
        similarity_threshold: Fraction | None = None
        """Cluster observations whose difflib ratio is at least this. By default they must be equal."""

    def outcome_advantage(self, batch: Batch) -> Tensor:
        options, config = self.options, self.config.advantage
        returns = step_returns(batch.episodes, options.gamma, config.invalid_penalty)
        clusters = cluster([turn.observation for turn in batch.turns], batch.group, options.similarity_threshold)
        step = step_advantage(returns, clusters, config.divide_by_std) * batch.has_peers
        batch.note("step_advantage", step)
        return super().outcome_advantage(batch) + options.step_weight * step

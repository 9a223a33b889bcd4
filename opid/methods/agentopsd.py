"""AgentOPSD, recursive belief credit (arXiv 2608.05987).

The teacher gap of each turn is evidence that the episode will succeed. Turns that revise that belief the way the
outcome went get more of the advantage:

    e_k = sum of D_t over turn k,    c_k = decay * c_{k-1} + e_k,    B_k = sigmoid(logit(B_0) + c_k)
    z_k = B_k - B_{k-1}, standardised within the episode
    A'_k = A_k * (1 - mix + mix * clip(1 + band * sign(A_k) * z_k, 1 - band, 1 + band))

The defaults are the paper's. The released scripts differ: their prior is a mean reward, and not a probability.
"""

import itertools
from typing import Literal

import torch
from torch import Tensor

from opid.batch import Batch
from opid.config import Fraction
from opid.credit import EPSILON, blend, exact_mean, group_means, turn_scores
from opid.iteration import Iteration
from opid.methods.teacher import Mix, TeacherMethod, TeacherOptions
from opid.records import Episode
from opid.section import value_at

PRIOR_FLOOR, BELIEF_FLOOR = 1e-4, 1e-6


def beliefs(evidence: Tensor, prior: Tensor, decay: float) -> Tensor:
    """B_0 to B_K, from one sequence's evidence [K]. The clip does not feed back into the sum."""
    sums = evidence.new_tensor(list(itertools.accumulate(evidence.tolist(), lambda total, e: decay * total + e)))
    return torch.cat((prior[None], (prior.logit() + sums).sigmoid().clamp(BELIEF_FLOOR, 1 - BELIEF_FLOOR)))


def standardize(credit: Tensor, variance_floor: float) -> Tensor:
    return (credit - exact_mean(credit)) / ((credit.var(correction=0) + variance_floor).sqrt() + EPSILON)


def reshape(advantage: Tensor, z: Tensor, mix: float, band: float, signed: bool) -> Tensor:
    return blend(advantage, 1 + band * (advantage.sign() if signed else 1) * z, mix, band)


class AgentOPSD(TeacherMethod):
    class Options(TeacherOptions):
        mix: Mix = 0.5
        """The share of the advantage that is rescaled, or a schedule for it. Where it is 0, this is GRPO."""
        band: Fraction = 0.2
        """The multiplier stays within 1 plus or minus this."""
        decay: Fraction = 0.95
        """Of earlier evidence, per turn."""
        prior: Literal["success_rate", "mean_score"] | Fraction = "success_rate"
        """The belief before the first turn: the group's share of successes, its mean score (released), or a number."""
        granularity: Literal["turn", "token"] = "turn"
        """`token` is the ablation that runs the recursion within each turn."""
        credit: Literal["revision", "gap"] = "revision"
        """`gap` is the ablation that takes the evidence itself, with no belief."""
        signed: bool = True
        """False is the ablation that rewards the size of a revision, whichever way it goes."""
        center_gap: bool = False
        """Subtract each sequence's mean evidence first, against saturation. Not in the paper."""

    options: Options

    def wants_skills(self, step: int, episode: Episode) -> bool:
        return value_at(self.options.mix, step) > 0

    def priors(self, batch: Batch) -> Tensor:
        """[episodes]"""
        prior, group = self.options.prior, batch.group[batch.first]
        if prior == "success_rate":
            values = torch.tensor([episode.success for episode in batch.episodes])
        elif prior == "mean_score":
            values = turn_scores(batch.episodes, self.config.advantage.invalid_penalty)[batch.first]
        else:
            values = torch.full(group.shape, prior, dtype=torch.float64)
        return group_means(values, group)[group].clamp(PRIOR_FLOOR, 1 - PRIOR_FLOOR)

    def revisions(self, evidence: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
        """One sequence's standardised credit [K], and its belief after each step [K]."""
        options = self.options
        evidence = evidence - evidence.mean() if options.center_gap else evidence
        belief = beliefs(evidence, prior, options.decay)
        credit = belief.diff() if options.credit == "revision" else evidence
        variance_floor = 1e-6 if options.granularity == "token" else 0
        return standardize(credit if options.signed else credit.abs(), variance_floor), belief[1:]

    def advantage(self, it: Iteration, batch: Batch) -> Tensor:
        options, outcome, priors = self.options, self.outcome_advantage(batch), self.priors(batch)
        # A turn with no advantage of its own is still evidence for the rest of its episode.
        needed = batch.to_turns(torch.stack([turns.any() for turns in batch.by_episode(outcome)]))
        gap, scored = self.teacher_gap(it, batch, needed)
        if options.granularity == "turn":
            sequences = zip(batch.by_episode(batch.turn_sums(gap)), priors)
        else:
            sequences = zip(batch.by_turn(gap), batch.to_turns(priors))
        z, belief = map(torch.cat, zip(*itertools.starmap(self.revisions, sequences)))
        if options.granularity == "turn":
            z, belief = batch.to_tokens(z), batch.to_tokens(belief)

        self.record(it, batch, belief[batch.lengths.cumsum(0) - 1], scored)
        return reshape(batch.to_tokens(outcome), z, value_at(options.mix, it.step), options.band, options.signed)

    def record(self, it: Iteration, batch: Batch, belief: Tensor, scored: Tensor) -> None:
        """`belief` [turns] is the one that each turn ends with."""
        batch.note("belief", [value if known else None for value, known in zip(belief.tolist(), scored.tolist())])
        if scored.any():
            saturated = (belief <= BELIEF_FLOOR) | (belief >= 1 - BELIEF_FLOOR)
            it.metrics["belief/saturated"] = float(saturated[scored].double().mean())
            it.metrics["belief/mean"] = float(belief[scored].mean())

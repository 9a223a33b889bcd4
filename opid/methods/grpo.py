"""GRPO over turns, and the base of every method that keeps its clipped loss.

Unlike the released trainers, it averages over a whole minibatch and not per micro-batch, shuffles episodes, and never
pads a batch with copied rows.
"""

from collections.abc import Sequence
from typing import Any

from pydantic import field_validator
from torch import Tensor

from opid.batch import Batch, Pass, Scored, Term
from opid.config import Config
from opid.credit import group_advantage, turn_scores
from opid.errors import OpidError
from opid.iteration import Iteration
from opid.losses import clipped_loss, importance, kl_loss
from opid.method import Method
from opid.plugins import Choice
from opid.records import Group
from opid.section import Section
from opid.suite import Suite


class GRPOOptions(Section):
    base: Choice | None = None
    """A method whose outcome advantage replaces GRPO's, such as `gigpo` or `rloo`: its `name`, and its options."""

    @field_validator("base")
    @classmethod
    def _only_an_advantage(cls, base: Choice | None) -> Choice | None:
        if base:
            method, _ = base.resolve("method", "method.base")
            hooks = ("view", "passes", "terms", "advantage")
            if any(getattr(method, hook, None) is not getattr(GRPO, hook) for hook in hooks):
                raise ValueError(f"{base.name} changes more than `outcome_advantage`. Choose one such as gigpo or rloo")
        return base


class GRPO(Method):
    Options: type[Section] = GRPOOptions

    compares_episodes = True

    def __init__(self, options: Any, config: Config, suite: Suite) -> None:
        super().__init__(options, config, suite)
        if self.compares_episodes and config.rollout.group < 2:
            raise OpidError(
                f"{config.method.name} compares the episodes of a task, so rollout.group must be 2 or more."
            )
        self.base: GRPO | None = None
        if base := getattr(options, "base", None):
            method, base_options = base.resolve("method", "method.base")
            self.base = method(base_options, config, suite)

    def passes(self, it: Iteration, groups: Sequence[Group]) -> list[Pass]:
        batch = Batch(groups, it.actor.prompter)
        return [Pass(batch, self.terms(it, batch), self.config.loss.aggregation)]

    def terms(self, it: Iteration, batch: Batch) -> list[Term]:
        return [self.policy_term(it, batch, self.advantage(it, batch)), *self.regularizers(it, batch)]

    def advantage(self, it: Iteration, batch: Batch) -> Tensor:
        """[tokens]. Most methods override only this."""
        return batch.to_tokens(self.outcome_advantage(batch))

    def outcome_advantage(self, batch: Batch) -> Tensor:
        """[turns]. A method that overrides only this can be the `base` of any other."""
        if self.base:
            return self.base.outcome_advantage(batch)
        config = self.config.advantage
        scores = turn_scores(batch.episodes, config.invalid_penalty)
        counted = batch.first if config.stats_over == "trajectories" else None
        return group_advantage(scores, batch.group, config.divide_by_std, counted) * batch.has_peers

    def policy_term(self, it: Iteration, batch: Batch, advantage: Tensor) -> Term:
        config = self.config.loss
        it.metrics["advantage/max_abs"] = max(it.metrics.get("advantage/max_abs", 0), float(advantage.abs().max()))
        batch.note("advantage", batch.turn_sums(advantage) / batch.lengths)

        def loss(now: Scored) -> Tensor:
            clips = (config.clip_low, config.clip_high, config.dual_clip)
            per_token = clipped_loss(now.logp, now.old_logp, now.take(advantage), *clips)
            if config.importance_cap:
                per_token = per_token * importance(now.old_logp, now.take(batch.sampler_logp), config.importance_cap)
            return per_token

        return Term("policy", 1.0, loss, matters=batch.turn_sums(advantage.abs()) != 0, uses_old_logp=True)

    def regularizers(self, it: Iteration, batch: Batch) -> list[Term]:
        config = self.config.loss
        terms = [Term("entropy", -config.entropy_weight, lambda now: now.entropy, uses_entropy=True)]
        if config.kl_weight:
            initial, estimator = it.reference_logp(batch), config.kl_estimator
            terms.append(Term("kl", config.kl_weight, lambda now: kl_loss(now.logp, now.take(initial), estimator)))
        return terms

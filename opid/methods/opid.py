"""OPID, on-policy skill distillation (arXiv 2606.26790).

An analyzer writes a skill for each finished episode and for its critical turns. The policy scores its own replies
again with the skill in the prompt, and the difference joins each token's advantage:

    A_t = A_k + w_episode * D_episode_t + w_step * D_step_t,    D_t = log p(y_t | skill) - log p(y_t)

Unlike the released code, the teacher's prompt is never cut, and a run whose analyses keep failing stops.
"""

from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from opid.batch import Batch, Scored, Term
from opid.iteration import Iteration
from opid.methods.teacher import Routing, TeacherMethod, TeacherOptions, route
from opid.plugins import Choice
from opid.records import Episode, Skills
from opid.section import Schedule, value_at

DistillMode = Literal["delta", "importance"]


def shape_gap(gap: Tensor, routed: Tensor, normalize: bool, clip: float | None) -> Tensor:
    """[tokens]. Standardise over the routed tokens, then clip."""
    if normalize and routed.any():
        mean, std = gap[routed].mean(), gap[routed].std(correction=0)
        gap = (gap - mean) / (std + 1e-6 if std > 1e-6 else 1) * routed
    return gap.clamp(-clip, clip) if clip else gap


def distill_loss(logp: Tensor, old_logp: Tensor, gap: Tensor, mode: DistillMode, clip: float | None) -> Tensor:
    """The gap as a loss of its own, in place of an advantage."""
    signal = gap if mode == "delta" else gap * (logp - old_logp).exp()
    signal = signal.clamp(-clip, clip) if clip else signal
    return -signal * logp if mode == "delta" else -signal


class OPID(TeacherMethod):
    class Options(TeacherOptions):
        skills: Choice = Choice(name="llm")
        """The skill source: its `name`, and its options."""
        episode_weight: NonNegativeFloat = 0.001
        """Of the episode skill's gap. 0 is the ablation without episode skills."""
        step_weight: NonNegativeFloat = 0.001
        """Of the step skills' gap. 0 is the ablation without step skills."""
        schedule: Schedule = 1.0
        """Multiplies every skill weight. Where it is 0, no analyzer is called and no teacher is scored."""
        routing: Routing = "critical_first"
        """`critical_first` gives a critical turn its step skill alone. `additive` scores it with each skill."""
        normalize_gap: bool = False
        """Standardise each kind of gap over the iteration's routed tokens."""
        gap_clip: PositiveFloat | None = None
        """Clip each token's gap to plus or minus this."""
        failed_only: bool = False
        """Analyse only the episodes that failed."""
        distill_weight: NonNegativeFloat = 0.0
        """Of the gap as a separate loss over routed tokens, which no published run uses."""
        distill_mode: DistillMode = "delta"
        """`delta` weights the log-probability by the gap, and `importance` the ratio."""
        distill_clip: PositiveFloat | None = None
        """Clip that loss's signal to plus or minus this."""

    options: Options

    def wants_skills(self, step: int, episode: Episode) -> bool:
        options = self.options
        active = value_at(options.schedule, step) * (options.episode_weight + options.step_weight) > 0
        return active and not (options.failed_only and episode.success)

    def terms(self, it: Iteration, batch: Batch) -> list[Term]:
        options, scale = self.options, value_at(self.options.schedule, it.step)
        (episode_gap, has_episode), (step_gap, has_step) = it.teacher_gaps(batch, *self.teacher_views(it, batch))

        def shaped(gap: Tensor, routed: Tensor) -> Tensor:
            return shape_gap(gap, batch.to_tokens(routed), options.normalize_gap, options.gap_clip)

        outcome = batch.to_tokens(self.outcome_advantage(batch))
        episode_term, step_term = shaped(episode_gap, has_episode), shaped(step_gap, has_step)
        skill = options.episode_weight * episode_term + options.step_weight * step_term
        advantage = outcome + scale * skill

        gap, routed = torch.where(batch.to_tokens(has_step), step_gap, episode_gap), has_episode | has_step
        self.record(it, batch, gap, has_episode, has_step)
        it.metrics["skill/share"] = float((scale * skill).abs().sum() / advantage.abs().sum().clamp(min=1e-12))

        def distill(now: Scored) -> Tensor:
            return distill_loss(now.logp, now.old_logp, now.take(gap), options.distill_mode, options.distill_clip)

        return [
            self.policy_term(it, batch, advantage),
            Term("distill", scale * options.distill_weight, distill, turns=routed, uses_old_logp=True),
            *self.regularizers(it, batch),
        ]

    def teacher_views(self, it: Iteration, batch: Batch) -> list[list[Skills | None]]:
        """Per turn, the view with its episode skill and the view with its step skill. The two never share a prompt."""
        options, views = self.options, list[Any]()
        for episode, turn in batch.places:
            analysis = self.analysis(it, episode)
            whole, step = route(analysis, turn, options.routing, options.episode_weight > 0, options.step_weight > 0)
            views.append((self.source.view(episode, whole, ""), self.source.view(episode, "", step)))
        return [[view[level] for view in views] for level in (0, 1)]

    def record(self, it: Iteration, batch: Batch, gap: Tensor, has_episode: Tensor, has_step: Tensor) -> None:
        names = ("none", "episode", "step", "both")
        batch.note("route", [names[code] for code in (has_episode + 2 * has_step).tolist()])
        self.record_gap(it, batch, gap, has_episode | has_step)
        it.metrics["skill/scale"] = value_at(self.options.schedule, it.step)
        it.metrics["skill/episode_turns"] = float(has_episode.double().mean())
        it.metrics["skill/step_turns"] = float(has_step.double().mean())

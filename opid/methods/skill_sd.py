"""Skill-SD: GRPO, plus an importance-weighted k3 estimate of KL(student || teacher).

L = GRPO's loss + weight * mean(ratio_t * (exp(-u_t) - 1 + u_t)),    u_t = logp_t - T_t
"""

from torch import Tensor

from opid.batch import Batch
from opid.iteration import Iteration
from opid.methods.teacher import Distillation
from opid.section import Schedule


def divergence(gap: Tensor) -> Tensor:
    """Of a token's teacher minus student log-probability. It can reach e^20, and only gradient clipping contains it."""
    return gap.clamp(max=20).exp() - 1 - gap


def skill_sd_loss(logp: Tensor, old_logp: Tensor, teacher_logp: Tensor) -> Tensor:
    """The gradient flows through both factors."""
    return (logp - old_logp).clamp(max=10).exp() * divergence(teacher_logp - logp)


class SkillSD(Distillation):
    class Options(Distillation.Options):
        weight: Schedule = 0.001
        """Of the distillation loss. Where it is 0, no teacher is scored."""

    def distill(self, logp: Tensor, old_logp: Tensor, teacher_logp: Tensor) -> Tensor:
        return skill_sd_loss(logp, old_logp, teacher_logp)

    def record_gap(self, it: Iteration, batch: Batch, gap: Tensor, scored: Tensor) -> None:
        super().record_gap(it, batch, gap, scored)
        it.metrics["skill/max_divergence"] = float(divergence(gap).max())

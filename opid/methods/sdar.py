"""SDAR: GRPO, plus likelihood on the policy's own tokens, gated by how much more the teacher likes them.

L = GRPO's loss + weight * mean(g_t * (T_t - logp_t)),    g_t = sigmoid(beta * (T_t - logp_t)), with no gradient
"""

from typing import Literal

from pydantic import NonNegativeFloat
from torch import Tensor

from opid.methods.opid import distill_loss
from opid.methods.teacher import Distillation

Loss = Literal["gated", "reverse_kl"]


def gated_loss(logp: Tensor, teacher_logp: Tensor, beta: float) -> Tensor:
    gap = teacher_logp - logp
    return (beta * gap.detach()).sigmoid() * gap


class SDAR(Distillation):
    class Options(Distillation.Options):
        loss: Loss = "gated"
        """`reverse_kl` is the sampled reverse KL to the teacher, in place of the gated loss."""
        beta: NonNegativeFloat = 5.0
        """The gate's sharpness."""

    def distill(self, logp: Tensor, old_logp: Tensor, teacher_logp: Tensor) -> Tensor:
        if self.options.loss == "gated":
            return gated_loss(logp, teacher_logp, self.options.beta)
        return distill_loss(logp, old_logp, teacher_logp - old_logp, "delta", None)

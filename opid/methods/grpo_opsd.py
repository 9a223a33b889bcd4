"""GRPO+OPSD: GRPO, plus on-policy self-distillation with no gate.

    L = GRPO's loss - weight * mean(D_t * logp_t),    D_t = T_t - old_logp_t

The released loss is SDAR's at beta = 0. Its gate is then 1/2 and its gradient ignores the teacher, so it is no default.
"""

from pydantic import NonNegativeFloat

from opid.methods.sdar import SDAR, Loss


class GRPOOPSD(SDAR):
    class Options(SDAR.Options):
        loss: Loss = "reverse_kl"
        """`gated` is the released loss, behind the papers' rows."""
        beta: NonNegativeFloat = 0.0
        """The sharpness of the gate in the `gated` loss."""

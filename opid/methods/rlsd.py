"""RLSD: the teacher rescales each token's advantage, and never changes its sign.

    A_t = A_k * (1 - mix + mix * clip(exp(sign(A_k) * D_t), 1 - band, 1 + band))

Unlike the released code, no teacher is scored where the advantage or the mix is 0.
"""

from torch import Tensor

from opid.batch import Batch
from opid.config import Fraction
from opid.credit import blend
from opid.iteration import Iteration
from opid.methods.teacher import Mix, TeacherMethod, TeacherOptions
from opid.records import Episode
from opid.section import value_at


def rlsd_advantage(advantage: Tensor, gap: Tensor, mix: float, band: float) -> Tensor:
    return blend(advantage, (advantage.sign() * gap).exp(), mix, band)


class RLSD(TeacherMethod):
    class Options(TeacherOptions):
        mix: Mix = [(0, 0.5), (100, 0.0)]
        """The share of the advantage that is rescaled, or a schedule for it. Where it is 0, this is GRPO."""
        band: Fraction = 0.2
        """The multiplier stays within 1 plus or minus this."""

    def wants_skills(self, step: int, episode: Episode) -> bool:
        return value_at(self.options.mix, step) > 0

    def advantage(self, it: Iteration, batch: Batch) -> Tensor:
        outcome, mix = self.outcome_advantage(batch), value_at(self.options.mix, it.step)
        gap, _ = self.teacher_gap(it, batch, outcome != 0)
        it.metrics["skill/mix"] = mix
        return rlsd_advantage(batch.to_tokens(outcome), gap, mix, self.options.band)

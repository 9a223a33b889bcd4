"""A credit rule in a file of your own: the turns that the teacher disputes take more of a failure's blame.

python train.py demo method.name=examples/credit_rule.py:Blame method.strength=1
"""

from pydantic import NonNegativeFloat
from torch import Tensor

from opid.batch import Batch
from opid.iteration import Iteration
from opid.methods.teacher import TeacherMethod, TeacherOptions


def blame(advantage: Tensor, turn_gap: Tensor, strength: float) -> Tensor:
    """[turns]. A negative advantage grows by up to `strength` of itself as the teacher's gap falls below 0."""
    return advantage * (1 + strength * (advantage < 0) * (-turn_gap).clamp(min=0).tanh())


class Blame(TeacherMethod):
    class Options(TeacherOptions):
        strength: NonNegativeFloat = 0.5
        """0 is GRPO."""

    def advantage(self, it: Iteration, batch: Batch) -> Tensor:
        outcome = self.outcome_advantage(batch)
        gap, _ = self.teacher_gap(it, batch, (outcome < 0) & (self.options.strength > 0))
        return batch.to_tokens(blame(outcome, batch.turn_sums(gap), self.options.strength))

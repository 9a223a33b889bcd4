"""OPSD, on-policy self-distillation: the teacher alone, with no reward term.

The released loss is SDAR's gated one. It can only raise the likelihood of sampled tokens, so the default here is the
sampled reverse KL.
"""

from opid.batch import Batch, Term
from opid.iteration import Iteration
from opid.methods.sdar import SDAR, Loss


class OPSD(SDAR):
    class Options(SDAR.Options):
        base: None = None
        """There is no outcome advantage to replace."""
        loss: Loss = "reverse_kl"
        """`gated` is the released loss, behind the papers' rows."""

    compares_episodes = False

    def terms(self, it: Iteration, batch: Batch) -> list[Term]:
        return [*self.regularizers(it, batch), self.distill_term(it, batch)]

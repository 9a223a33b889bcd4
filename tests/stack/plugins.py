"""Methods and engines that go wrong on purpose."""

import os
import signal

from opid import ranks
from opid.batch import Term
from opid.engines.vllm import VLLMEngine
from opid.methods.grpo import GRPO


class BadGradient(GRPO):
    """In iteration 2, rank 1's loss is finite and its gradient is not."""

    def terms(self, it, batch):
        def loss(now):
            return (now.logp - now.logp.detach() + (it.step != 2 or ranks.rank() != ranks.count() - 1)).sqrt()

        return [*super().terms(it, batch), Term("root", 1.0, loss)]


class Dies(GRPO):
    def terms(self, it, batch):
        if it.step == 2 and ranks.rank() == 1 and os.environ.get("DIE"):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().terms(it, batch)


class NoPush(VLLMEngine):
    def _push(self, weights):
        if self.policy.version:
            list(weights)
        else:
            super()._push(weights)


class NoCacheReset(VLLMEngine):
    def _reset_cache(self):
        pass

"""The optimiser under DeepSpeed ZeRO 1, 2 or 3."""

import math
import os
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.nn.functional as F
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.state import is_initialized
from deepspeed import utils as fragments
from torch import Tensor, nn
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from opid import ranks
from opid.config import OptimConfig, ZeroConfig
from opid.optimizer import STATE_KEYS, Optimizer
from opid.scorer import Scorer
from opid.tree import filler


class SkippableAdamW(torch.optim.AdamW):
    """DeepSpeed has no way to drop a gradient, so it takes its step as usual and this part does nothing."""

    skip = False

    def step(self, closure: Any = None) -> Any:
        return None if self.skip else super().step(closure)


def deepspeed_config(zero: ZeroConfig, bf16: bool, grad_clip: float) -> dict[str, Any]:
    sharding: dict[str, Any] = {"stage": zero.stage, "stage3_param_persistence_threshold": zero.persistence_threshold}
    on_cpu = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    if zero.offload != "none":
        sharding["offload_optimizer"] = on_cpu
    if zero.offload == "all":
        sharding["offload_param"] = on_cpu
    return {
        "zero_optimization": sharding,
        "bf16": {"enabled": bf16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "gradient_clipping": grad_clip,
        # The number of micro-batches varies, so the learner scales the loss and marks the last one itself.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW runs on a CPU too, and needs no compiler
    }


class ZeroOptimizer(Optimizer):
    def __init__(self, scorer: Scorer, config: OptimConfig, zero: ZeroConfig) -> None:
        self.zero = zero
        super().__init__(scorer, config)

    def prepare(self) -> None:
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on a CPU it would compile for minutes
        os.environ.setdefault("LOCAL_RANK", "0")
        ranks.join()
        bf16 = self.scorer.dtype == torch.bfloat16
        settings = deepspeed_config(self.zero, bf16, self.config.grad_clip)
        # An accelerator takes one DeepSpeed model. A critic gets a second one, which inherits the first one's plug-in.
        plugin = None if is_initialized() else DeepSpeedPlugin(hf_ds_config=settings, zero3_init_flag=False)
        self.accelerator = Accelerator(deepspeed_plugin=plugin, mixed_precision="bf16" if bf16 else "no")
        unset_hf_deepspeed_config()  # or transformers would shard every model loaded from now on, a sampler too
        self.adam = SkippableAdamW(self.trained.values(), weight_decay=self.config.weight_decay, fused=True)
        self.inner = [self.adam]
        self.module, _ = self.accelerator.prepare(self.scorer, self.adam)
        self.module.eval()
        self.gradient_sum = torch.zeros((), device=ranks.device())  # only whether it is finite matters
        for weight in self.trained.values():
            weight.register_hook(self._watch)

    def _watch(self, gradient: Tensor) -> None:
        self.gradient_sum += gradient.sum(dtype=torch.float32)

    def backward(self, loss: Tensor, last: bool) -> None:
        self.module.set_gradient_accumulation_boundary(last)
        self.module.backward(loss * ranks.count())  # DeepSpeed averages over the ranks

    def step(self, lr: float, finite: bool) -> float | None:
        self.adam.skip = not (finite and all(map(math.isfinite, ranks.gather(float(self.gradient_sum)))))
        self.gradient_sum.zero_()
        self.set_lr(lr)
        self.module.step()
        return None if self.adam.skip else float(self.module.get_global_grad_norm())

    def read(self, weight: nn.Parameter, key: str) -> Tensor | None:
        if key == "weight":
            return fragments.safe_get_full_fp32_param(weight)
        state: dict[str, Tensor] = next(iter(self.adam.state.values()), {})
        if key == "step" or key not in state:
            return state.get(key)
        return fragments.safe_get_full_optimizer_state(weight, key)

    def write(self, weight: Any, key: str, value: Tensor) -> None:
        if key == "step":
            for state in self.adam.state.values():
                state[key].copy_(value)
            return
        setters = (fragments.safe_set_full_fp32_param, fragments.safe_set_full_optimizer_state)
        if self.zero.stage == 3:  # its setter for whole tensors fails when the ranks do not divide the size
            size = weight.ds_tensor.numel()
            value = F.pad(value.flatten(), (0, size * ranks.count() - value.numel())).split(size)[ranks.rank()]
            setters = (fragments.safe_set_local_fp32_param, fragments.safe_set_local_optimizer_state)
        if key == "weight":
            setters[0](weight, value)
        else:
            setters[1](weight, value, key)

    def load(self, folder: Path, keys: tuple[str, ...] = STATE_KEYS) -> None:
        super().load(folder, keys[:1])
        # A step of size zero copies the master weights to the working ones, and makes the state that is filled next.
        self.backward(0 * self.module(filler()).logp.sum(), last=True)
        self.step(0.0, finite=True)
        super().load(folder, keys[1:])

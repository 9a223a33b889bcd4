"""LoRA, and a model's weights in plain Hugging Face form however they are adapted or sharded."""

import contextlib
import copy
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from opid import ranks
from opid.config import LoraConfig
from opid.errors import OpidError
from opid.records import Row
from opid.scorer import Scorer, Scores


def add_lora(model: Any, config: LoraConfig, seed: int) -> None:
    """In place: the model keeps its class, and all but its adapters are frozen."""
    import peft
    from transformers.pytorch_utils import Conv1D

    torch.manual_seed(seed)
    targets = config.targets or "all-linear"
    settings = peft.LoraConfig(r=config.rank, lora_alpha=config.alpha or 2 * config.rank, target_modules=targets)
    try:
        peft.inject_adapter_in_model(settings, model).eval()
    except ValueError as error:
        raise OpidError(f"lora.targets: {error}") from None
    all_linear = all(isinstance(layer.base_layer, nn.Linear | Conv1D) for layer in _adapted(model))
    if not all_linear or hasattr(model.get_output_embeddings(), "lora_A"):
        raise OpidError("lora.targets can name only linear layers inside the blocks, not the embeddings or the head.")


def _adapted(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if hasattr(layer, "lora_A")]


class BaseWeights:
    """The reference policy under LoRA: the policy itself with its adapters off, so there is no second copy."""

    def __init__(self, policy: Scorer) -> None:
        self.policy, self.layers = policy, _adapted(policy)

    def score(self, rows: Sequence[Row]) -> Scores:
        for layer in self.layers:
            layer.enable_adapters(False)
        try:
            return self.policy.score(rows)
        finally:
            for layer in self.layers:
                layer.enable_adapters(True)


def frozen_copy(policy: Scorer, share: bool = False) -> Scorer:
    """With `share`, weights that are frozen already are not copied, so under LoRA it costs only the adapters."""
    shared = {id(weight): weight for weight in policy.parameters() if share and not weight.requires_grad}
    return copy.deepcopy(policy, shared).requires_grad_(False)


def reference_for(policy: Scorer) -> Scorer | BaseWeights:
    """Call this before the policy is trained or sharded."""
    return BaseWeights(policy) if _adapted(policy) else frozen_copy(policy)


def is_sharded(model: nn.Module) -> bool:
    return any(hasattr(weight, "ds_id") for weight in model.parameters())


def _whole(weight: Any, master: bool) -> Tensor:
    """A weight in one piece. Under ZeRO all ranks must ask together."""
    if hasattr(weight, "quant_state"):
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(weight.data, weight.quant_state)
    gathered: Any = contextlib.nullcontext()
    if hasattr(weight, "ds_id") or hasattr(weight, "_hp_mapping"):
        import deepspeed

        if master and weight.requires_grad:
            return deepspeed.utils.safe_get_full_fp32_param(weight)
        gathered = deepspeed.zero.GatheredParameters([weight])
    with gathered:
        return weight.detach().clone()  # a gathered buffer is freed, and vLLM holds a tensor until its layer is whole


def plain_weights(model: Any, master: bool = False) -> Iterator[tuple[str, Tensor]]:
    """One tensor at a time, with adapters merged in. A tied weight comes under each of its names."""
    for name, weight in model.named_parameters(remove_duplicate=False):
        if ".lora_" in name:
            continue
        value = _whole(weight, master)
        if name.endswith(".base_layer.weight"):
            layer = model.get_submodule(name.removesuffix(".base_layer.weight"))
            down, up = (_whole(half["default"].weight, master).float() for half in (layer.lora_A, layer.lora_B))
            change = layer.scaling["default"] * up @ down
            merged = value + (change.T if layer.fan_in_fan_out else change)
            value = merged.to(torch.float32 if master else value.dtype)
        yield name.replace(".base_layer.", "."), value


def export(model: Any, folder: Path, tokenizer: Any) -> None:
    """A plain fp32 model, and under LoRA also `adapter/` in PEFT's format. All ranks call this; rank 0 writes."""
    main = ranks.rank() == 0
    own_names = {name.replace(".base_layer.", ".") for name, _ in model.named_parameters()}
    weights = {name: value.float().cpu() for name, value in plain_weights(model, True) if main and name in own_names}
    adapters = {name: _whole(weight, True).cpu() for name, weight in model.named_parameters() if ".lora_" in name}
    saved = model.state_dict().keys()
    buffers = {name: value for name, value in model.named_buffers() if name in saved}

    def write() -> None:
        plain = model
        if getattr(model, "is_quantized", False):  # it would be saved as such, whatever weights it is given
            architecture = copy.deepcopy(model.config)
            del architecture.quantization_config
            with torch.device("meta"):
                plain = type(model)(architecture)
            plain.generation_config = model.generation_config
        plain.save_pretrained(folder, state_dict=weights | buffers)
        tokenizer.save_pretrained(folder)
        if adapters:
            settings = model.peft_config["default"]
            settings.base_model_name_or_path = model.name_or_path
            settings.save_pretrained(folder / "adapter")
            named = {"base_model.model." + re.sub(r"\.default\b", "", name): value for name, value in adapters.items()}
            save_file(named, folder / "adapter" / "adapter_model.safetensors")

    ranks.on_main(write)

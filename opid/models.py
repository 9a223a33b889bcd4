"""Loads Hugging Face models. Nothing in a model's folder is ever run as code."""

import functools
import logging
import pickle
from pathlib import Path
from types import MethodType
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import (
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedModel,
)
from transformers.modeling_layers import GradientCheckpointingLayer

from opid import ranks
from opid.attention import BlockAttention, RunAttention, TreeAttend, delegated_attention
from opid.chat import Chat
from opid.config import Config
from opid.errors import OpidError
from opid.heap import keep_freed_memory
from opid.onednn import speed_up_linear_layers
from opid.records import Row
from opid.scorer import Scorer
from opid.tree import pack
from opid.weights import add_lora

NANO = Path(__file__).parent / "nano" / "model"
AttentionInterface.register("opid", delegated_attention)
transformers.logging.disable_progress_bar()


def load_pretrained(loader: Any, name: str, label: str = "model.name=", **settings: Any) -> Any:
    try:
        return loader.from_pretrained(NANO if name == "nano" else name, trust_remote_code=False, **settings)
    except pickle.UnpicklingError:  # whose own message advises running the file's code
        raise OpidError(f"cannot load {label}{name}: its .bin file holds more than weights.") from None
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        reason = str(error).strip().splitlines()[0]
        raise OpidError(f"cannot load {label}{name} (a Hugging Face id, a folder, or nano): {reason}") from None


def load_architecture(name: str) -> Any:
    return load_pretrained(AutoConfig, name)


def load_tokenizer(name: str) -> Any:
    return load_pretrained(AutoTokenizer, name)


def _in_four_bits(config: Config, dtype: torch.dtype) -> dict[str, Any]:
    if not config.model.four_bit:
        return {}
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    return {"quantization_config": settings}


def load_scorer(config: Config, name: str, trained: bool = True) -> Scorer:
    device = ranks.device()
    if device.type == "cpu":
        keep_freed_memory()
    bf16 = config.model.precision == "bf16" or (config.model.precision == "auto" and device.type == "cuda")
    dtype = torch.bfloat16 if bf16 else torch.float32
    # DeepSpeed keeps the fp32 master weights itself.
    stored = torch.float32 if trained and not config.zero.stage_for(ranks.count()) else dtype
    model = load_pretrained(AutoModelForCausalLM, name, dtype=stored, device_map=device, **_in_four_bits(config, dtype))
    model.eval()  # dropout would make two scorings of one token disagree
    if not config.model.compile:  # the compiler would stop at each of them
        speed_up_linear_layers(model)
    for layer in model.modules() if config.model.four_bit else ():
        layer.support_avx512bf16_for_cpu = False  # or bitsandbytes repacks its weights for good, for inference only
    scorer = Scorer(model, enable_trees(model, dtype), dtype, config.rollout.temperature, config.optim.token_budget)
    if (needed := config.prompt.max_tokens + config.rollout.max_tokens) > scorer.context:
        raise OpidError(f"prompt.max_tokens + rollout.max_tokens is {needed}, but {name} reads only {scorer.context}.")
    _wrap_layers(scorer, config.model.compile, config.model.recompute and trained)
    return scorer


def load_policy(config: Config, name: str, training: bool) -> tuple[Scorer, Chat]:
    tokenizer, scorer = load_tokenizer(name), load_scorer(config, name, training)
    model: Any = scorer.model
    if training and config.lora.rank:
        add_lora(model, config.lora, config.seed)
    ends = model.generation_config.eos_token_id
    return scorer, Chat(tokenizer, ends if isinstance(ends, list) else [ends])


def _wrap_layers(scorer: Scorer, compiled: bool, recomputed: bool) -> None:
    """Compile or recompute each layer. transformers' own switch for the latter would also turn dropout on."""
    layers: list[Any] = [layer for layer in scorer.modules() if isinstance(layer, GradientCheckpointingLayer)]
    forwards = {type(layer): type(layer).forward for layer in layers}
    if compiled:
        # Attention stays outside, so that all layers and all trees share one compilation.
        AttentionInterface.register("opid", torch.compiler.disable(delegated_attention))
        forwards = {kind: torch.compile(forward, dynamic=True) for kind, forward in forwards.items()}
        scorer.read = torch.compile(scorer.read, dynamic=True)
    if recomputed:
        forwards = {kind: functools.partial(_recomputed, forward) for kind, forward in forwards.items()}
    for layer in layers if compiled or recomputed else ():
        layer.forward = MethodType(forwards[type(layer)], layer)  # a copy of the model gets bound to its own layers


def _recomputed(forward: Any, layer: Any, *inputs: Any, **settings: Any) -> Any:
    return checkpoint(functools.partial(forward, layer, **settings), *inputs, use_reentrant=False)


def enable_trees(model: PreTrainedModel, dtype: torch.dtype = torch.float32) -> TreeAttend | None:
    """Switch to the fastest tree attention that gives this model's own numbers. If none does, leave it as it is."""
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ["sliding" if getattr(config, "sliding_window", None) else "full"]
    capped = any(getattr(config, f"{place}_logit_softcapping", None) for place in ("attn", "final"))
    if capped or not all(kind.startswith("full") for kind in kinds) or not model.is_backend_compatible():
        return None
    # A config cannot reveal every difference, such as a scaled head or a faulty kernel, so try a small tree.
    own, expected = model.config._attn_implementation, _probe(Scorer(model, None, dtype, 1.0, 0))
    model.set_attn_implementation("opid")
    candidates: list[TreeAttend] = [RunAttention, BlockAttention]
    for attention in candidates if model.device.type == "cuda" and dtype == torch.bfloat16 else candidates[1:]:
        try:
            found = _probe(Scorer(model, attention, dtype, 1.0, 999))
            tolerance = 1e-3 if dtype == torch.float32 else 0.25  # bf16 rounding alone gives about 0.04
            if all((got - want).norm() <= tolerance * want.norm() for got, want in zip(found, expected)):
                return attention
            reason = "it gives other numbers than plain rows"
        except Exception as error:  # the layers do not pass `attend` on, or the kernel does not run on this GPU
            reason = repr(error)[:200]
        logging.getLogger("opid").warning("%s is not used, which costs speed: %s", attention.__name__, reason)
    model.set_attn_implementation(own)
    return None


def _probe(scorer: Scorer) -> tuple[Tensor, Tensor]:
    """The log-probabilities of three branching rows, and a gradient that has come back through every layer."""
    text = np.random.default_rng(0).integers(1, 200, (4, 12), dtype=np.int32)
    rows = [Row(np.concatenate((text[0], branch[:4])), branch[4:]) for branch in text[1:]]
    logp = torch.cat([scorer(tree).logp for tree in pack(rows, scorer.budget)])
    first_norm = next(weight for weight in scorer.parameters() if weight.ndim == 1)
    return logp.detach() - logp.detach().mean(), torch.autograd.grad(logp.sum(), first_norm)[0].float()

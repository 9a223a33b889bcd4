"""Loads Hugging Face models. Nothing in a model's folder is ever run as code."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from opid.attention import delegated_attention
from opid.chat import Chat
from opid.config import Config
from opid.errors import OpidError
from opid.records import Row, as_tokens
from opid.scorer import Scorer

NANO = Path(__file__).parent / "nano" / "model"
AttentionInterface.register("opid", delegated_attention)
transformers.logging.disable_progress_bar()


def load_policy(config: Config, name: str, device: torch.device) -> tuple[Scorer, Chat]:
    source = NANO if name == "nano" else name
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        model: Any = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, trust_remote_code=False)
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise OpidError(f"cannot load model.name={name} (a Hugging Face id, a folder, or nano): {reason}") from None
    model.to(device).eval()  # dropout would make two scorings of one token disagree
    trees = enable_trees(model)
    if config.model.recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        for layer in model.modules():
            layer.training = isinstance(layer, GradientCheckpointingLayer)  # these layers alone, not their dropout
    bf16 = config.model.precision == "bf16" or (config.model.precision == "auto" and device.type == "cuda")
    dtype = torch.bfloat16 if bf16 else torch.float32
    ends = model.generation_config.eos_token_id
    scorer = Scorer(model, trees, dtype, config.rollout.temperature, config.optim.token_budget)
    if (needed := config.prompt.max_tokens + config.rollout.max_tokens) > scorer.context:
        raise OpidError(f"prompt.max_tokens + rollout.max_tokens is {needed}, but {name} reads only {scorer.context}.")
    return scorer, Chat(tokenizer, ends if isinstance(ends, list) else [ends])


def enable_trees(model: PreTrainedModel) -> bool:
    """Switch to tree attention if it gives this model's own numbers. Otherwise leave the model as it is."""
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ["sliding" if getattr(config, "sliding_window", None) else "full"]
    capped = any(getattr(config, f"{place}_logit_softcapping", None) for place in ("attn", "final"))
    if capped or not all(kind.startswith("full") for kind in kinds) or not model.is_backend_compatible():
        return False
    # A config cannot reveal every difference, such as a scaled head or a convolution, so try a small tree.
    rows = [Row(as_tokens([1, 2, 3, branch]), as_tokens([7, 8, branch])) for branch in (4, 5, 6)]
    own = model.config._attn_implementation
    expected = Scorer(model, False, model.dtype, 1.0, 0).score(rows).logp
    model.set_attn_implementation("opid")
    try:
        if torch.allclose(Scorer(model, True, model.dtype, 1.0, 64).score(rows).logp, expected, atol=1e-3):
            return True
    except (TypeError, AttributeError, RuntimeError):  # its layers do not pass `attend` on, or call it differently
        pass
    model.set_attn_implementation(own)
    return False

"""`opid train --dry-run`: what a run would cost, from the model's config alone."""

import contextlib

import torch
from transformers import AutoModelForCausalLM

from opid.agent import check_four_bit
from opid.config import Config
from opid.driver import Driver
from opid.method import Method
from opid.methods.teacher import TeacherMethod
from opid.models import load_architecture
from opid.records import Episode, Task
from opid.scorer import LOGITS_PER_CHUNK
from opid.suite import open_suite
from opid.weights import add_lora


def memory_per_gpu(config: Config, gpus: int, reference: bool, critic: bool) -> dict[str, float]:
    """Bytes during an update, by what they are for. It leaves out CUDA's own and DeepSpeed's buffers, 2 to 4 GB."""
    check_four_bit(config, training=True)
    architecture = load_architecture(config.model.name)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(architecture)
        if config.lora.rank:
            add_lora(model, config.lora, 0)
    total = sum(weight.numel() for weight in model.parameters())
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    if config.model.four_bit:  # half a byte each, beside embeddings that stay whole
        ends = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        whole = trained + sum(weight.numel() for weight in ends)
        total = whole + (total - whole) // 8
    stage, offload, models = config.zero.stage_for(gpus), config.zero.offload, 1 + critic
    compute = 4 if config.model.precision == "fp32" else 2
    stored = compute if stage else 4

    shape = architecture.get_text_config()
    width, layers, tokens = shape.hidden_size, shape.num_hidden_layers, config.optim.token_budget
    # Per token: the MLP keeps four inner tensors; norms, projections and attention about sixteen of the model's width.
    per_layer = tokens * compute * (4 * getattr(shape, "intermediate_size", 4 * width) + 16 * width)
    return {
        "weights": 0 if offload == "all" else models * total * stored / (gpus if stage == 3 else 1),
        "bf16 copies": total * compute if stored > compute else 0,
        "reference": total * stored if reference and not config.lora.rank else 0,
        "gradients": 0 if offload != "none" and stage > 1 else models * trained * 4 / (gpus if stage > 1 else 1),
        "optimiser": 0 if offload != "none" else models * trained * (12 / gpus if stage else 8),
        "activations": per_layer + layers * tokens * width * stored if config.model.recompute else layers * per_layer,
        "logits": 4 * 4 * min(LOGITS_PER_CHUNK, tokens * shape.vocab_size),
    }


def analyzer_calls(config: Config, method: Method) -> int:
    """If every episode fails and every answer parses. An answer that does not parse is asked for once more."""
    if not (isinstance(method, TeacherMethod) and method.source.calls_a_model):
        return 0
    failed = Episode(Task("", "", ""))
    steps = sum(method.wants_skills(step, failed) for step in range(1, config.steps + 1))
    return steps * config.rollout.tasks * config.rollout.group


def describe_memory(config: Config, gpus: int, reference: bool, critic: bool) -> str:
    memory = memory_per_gpu(config, gpus, reference, critic)
    parts = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in memory.items() if size)
    return f"# Memory per GPU on {gpus}, during an update: about {sum(memory.values()) / 1e9:.1f} GB ({parts})"


def describe_cost(config: Config, gpus: int) -> str:
    method_class, options = config.method.resolve("method")
    if issubclass(method_class, Driver):
        return method_class(options, config).describe_cost(gpus)
    with contextlib.closing(open_suite(config.env)) as suite:
        method = method_class(options, config, suite)
        calls = analyzer_calls(config, method)
    memory = describe_memory(config, gpus, method.uses_reference and config.loss.kl_weight > 0, method.trains_a_critic)
    return f"{memory}\n# Analyzer calls: {calls:,}, before any retries"

"""OPID iterations on a random model of Qwen2.5-1.5B's shape, by attention path and engine: python benchmarks/device.py

It needs no network. Replies are noise and always run to their limit, so every variant does the same work.
"""

import argparse
import asyncio
import importlib.util
import statistics
import subprocess
import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from opid.attention import BlockAttention
from opid.config_file import load_config
from opid.loop import Trainer
from opid.models import load_tokenizer
from opid.schedule import TaskSchedule
from opid.suite import open_suite

SHAPE = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "num_attention_heads": 12}
SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
VARIANTS = {"default": [], "block attention": [], "vllm": ["engine.name=vllm", "engine.arguments.enforce_eager=true"]}


def save_model(folder, small):
    tokenizer = load_tokenizer("nano")
    shape = SMALL | {"vocab_size": 4096} if small else SHAPE | {"vocab_size": 151936}
    config = Qwen2Config(**shape, num_key_value_heads=2, tie_word_embeddings=True, eos_token_id=tokenizer.eos_token_id)
    with torch.device("cpu" if small else "cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def measure(variant, folder, small):
    size = ["rollout.tasks=2", "rollout.max_turns=3"] if small else ["rollout.tasks=8", "rollout.max_turns=8"]
    settings = [f"model.name={folder}", f"out={folder}/run", "prompt.template=compact", "rollout.group=8", *size]
    settings += ["rollout.max_tokens=32", "loss.kl_weight=0.01", "optim.lr=1e-6", "optim.token_budget=8192"]
    config = load_config("demo", [*settings, "eval.every=0", "save.episodes_every=0", *VARIANTS[variant]])
    suite = open_suite(config.env)
    method, options = config.method.resolve("method")
    trainer = Trainer(config, method(options, config, suite), TaskSchedule(suite, config), None)
    if variant == "block attention":
        trainer.agent.policy.trees = trainer.reference.trees = BlockAttention
    lines = [asyncio.run(trainer.iterate(step)) for step in (1, 2, 3)][1:]  # the first one compiles
    phases = [name for name in lines[0] if name.startswith("time/")]
    times = ", ".join(f"{name[5:]} {statistics.fmean(line[name] for line in lines):.2f} s" for name in phases)
    memory = f", peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if torch.cuda.is_available() else ""
    attention = getattr(trainer.agent.policy.trees, "__name__", "plain rows")
    print(f"{variant} ({attention}): {times}{memory}, sampler gap {lines[-1]['sampler/mean_gap']:.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variant", nargs="?", choices=VARIANTS, help=argparse.SUPPRESS)
    parser.add_argument("folder", nargs="?", help=argparse.SUPPRESS)
    args, small = parser.parse_args(), not torch.cuda.is_available()
    if args.variant:
        measure(args.variant, args.folder, small)
    else:
        print("No GPU: a small model stands in, to check this script." if small else torch.cuda.get_device_name())
        with tempfile.TemporaryDirectory() as folder:
            save_model(folder, small)
            torch.cuda.empty_cache()
            for variant in VARIANTS:
                if variant == "vllm" and not importlib.util.find_spec("vllm"):
                    print("vllm: skipped, it is not installed")
                else:  # a process each, so that each starts with an empty GPU
                    subprocess.run([sys.executable, __file__, variant, folder], check=True)

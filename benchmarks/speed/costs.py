"""What our own code costs: python -m benchmarks.speed.costs

The scorer's share of the CPU's speed, and our Python in an OPID iteration whose model and sampler take no time.
"""

import asyncio
import contextlib
import io
import random
import resource
import tempfile
import time
import timeit
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import opid
from opid.agent import Agent
from opid.batch import Batch
from opid.engines import Completion, Engine
from opid.heap import collect_rarely
from opid.loop import Trainer
from opid.metrics import MetricsLog
from opid.models import load_tokenizer
from opid.onednn import linear
from opid.records import as_tokens
from opid.scorer import Scorer, Scores

from .sides import Measurement, alone
from .workload import SMOLLM, WORDS, Workload

STUB = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8}


class Instant(Engine):
    def wake(self):
        self.thoughts = [self.chat.encode(f" {word}").tolist() for word in WORDS]
        self.opening = self.chat.encode("<think>").tolist()
        places = [f"{kind} {n}" for kind in ("cabinet", "drawer", "shelf", "countertop", "desk") for n in (1, 2, 3)]
        self.endings = [self.chat.reply(f"</think><action>go to {place}</action>").tolist() for place in places]

    async def generate(self, request):
        rng = random.Random(request.seed)
        tokens = [*self.opening, *(word[0] for word in rng.choices(self.thoughts, k=64)), *rng.choice(self.endings)]
        return Completion(as_tokens(tokens), [-1.0] * len(tokens))


def overhead(layout, episodes, turns):
    """One process does all of it, which is more than any rank of several does."""
    collect_rarely()  # as the `opid` command does
    packed = 0

    def forward(self, tree, **_):
        nonlocal packed
        packed += len(tree.tokens)
        logp = self.model.model.norm.weight[0] * 0 - torch.ones(len(tree.targets))
        return Scores(logp, -logp, *(torch.empty(len(logp), 0),) * 2)

    with tempfile.TemporaryDirectory() as folder:
        shape = AutoConfig.from_pretrained(SMOLLM, **STUB, num_key_value_heads=1)
        AutoModelForCausalLM.from_config(shape).save_pretrained(folder)
        load_tokenizer(SMOLLM).save_pretrained(folder)
        workload = Workload("", folder, episodes // 8, 8, turns)
        config = workload.config(layout, folder, f"engine.name={__name__}:Instant", "prompt.max_tokens=4096")
        suite = opid.load_suite("alfworld")
        tasks = random.Random(0).choices(suite.tasks(workload.split), k=workload.tasks)
        method, options = config.method.resolve("method")
        trainer = Trainer(config, method(options, config, suite), [tasks] * 2, None)
        with contextlib.redirect_stderr(io.StringIO()):  # its progress bar
            log, Scorer.forward = MetricsLog(config, 0), forward
        with open("/proc/self/statm") as file:
            before = int(file.read().split()[1]) * resource.getpagesize()
        start = time.perf_counter()
        log.write(1, asyncio.run(trainer.iterate(1)))
        seconds = time.perf_counter() - start
        log.close()
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    return seconds, grown, packed


def best_seconds(work, repeats):
    return min(timeit.repeat(work, number=1, repeat=repeats))


def scorer_speed():
    """FLOP/s of one tree's forward and backward pass, counting only the products that the result needs, and of a
    square matrix product by PyTorch's default and by the kernel that we use."""
    work = Measurement(Workload("", SMOLLM, 1, 2, budget=4096), "paper")
    agent = Agent(work.config, work.suite, SMOLLM, training=True)
    for episode in work.episodes:
        for index, turn in enumerate(episode.turns):
            turn.first_shown = max(0, index - 5)
    tree = agent.policy.pack(Batch([opid.Group(work.tasks[0], work.episodes)], agent.prompter).rows)[0]
    model = agent.policy.model
    layers = sum(weight.numel() for weight in model.model.layers.parameters()) * len(tree.tokens)
    attention = 2 * model.config.num_hidden_layers * model.config.hidden_size * int((tree.positions + 1).sum())
    products = layers + attention + model.lm_head.weight.numel() * len(tree.targets)
    ours = 6 * products / best_seconds(lambda: agent.policy(tree).logp.sum().backward(), 3)
    square = torch.randn(2048, 2048)
    return ours, *(2 * 2048**3 / best_seconds(partial(f, square, square), 9) for f in (torch.mm, linear))


if __name__ == "__main__":
    ours, plain, fastest = alone(scorer_speed)
    print(f"The scorer: {ours / 1e9:.0f} GFLOP/s. That is {ours / plain:.0%} of torch.mm's {plain / 1e9:.0f}, ", end="")
    print(f"and {ours / fastest:.0%} of our kernel's {fastest / 1e9:.0f}.\n")
    print("| layout | episodes x turns | tokens scored | seconds | memory |\n|---|---|---|---|---|")
    for layout in ("paper", "compact"):
        for episodes, turns in ((128, 30), (1280, 30), (128, 300)):
            seconds, grown, tokens = alone(overhead, layout, episodes, turns)
            print(f"| `{layout}` | {episodes} x {turns} | {tokens / 1e6:.1f}M | {seconds:.1f} | {grown / 1e9:.2f} GB |")

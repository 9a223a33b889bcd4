"""One measurement of one side. Each runs in a fresh process, after a warm-up iteration of one turn."""

import asyncio
import contextlib
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from transformers import AutoModelForCausalLM

import opid
from opid import heap, onednn
from opid.chat import Chat
from opid.loop import Trainer
from opid.models import load_tokenizer
from opid.prompts import Prompter, Template
from opid.ranks import device

from .peers import SAMPLERS, transcript, trl_iteration
from .recipe import Recipe
from .workload import Replay, replies_by_seed

GPU = torch.cuda.is_available()
PLAIN_GRPO = (  # TRL's defaults
    *("method.name=grpo", "loss.kl_weight=0", "loss.entropy_weight=0", "optim.minibatch=null"),
    *("advantage.invalid_penalty=0", "advantage.stats_over=trajectories"),
)


def alone(function, *arguments):
    """In a fresh process, so that peak memory and caches are its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


class Measurement:
    def __init__(self, workload, layout, *overrides):
        heap.collect_rarely()  # every side gets the `opid` command's settings of the collector and the allocator
        heap.keep_freed_memory()
        self.folder = tempfile.TemporaryDirectory()
        self.config = workload.config(layout, self.folder.name, *overrides)
        self.suite, self.chat = opid.load_suite(workload.env), Chat(load_tokenizer(workload.model))
        self.groups = workload.episodes(self.suite, self.chat)
        self.episodes = [episode for group in self.groups for episode in group]
        self.tasks = [group[0].task for group in self.groups]
        self.seconds = {}
        Replay.replies = replies_by_seed(self.groups)

    @contextlib.contextmanager
    def timed(self, phase):
        start = time.perf_counter()
        yield
        if GPU:
            torch.cuda.synchronize()
        self.seconds[phase] = time.perf_counter() - start

    def warm_up(self, iterate, reference, optimizer):
        rollout = vars(self.config.rollout)
        turns, rollout["max_turns"] = rollout["max_turns"], 1
        asyncio.run(iterate(0))  # at a learning rate of 0
        rollout["max_turns"] = turns
        for state in optimizer.state.values():
            state["exp_avg"].zero_()
        if reference:  # as if training had moved the policy, or the KL term would have no gradient
            for weight in reference.parameters():
                weight.mul_(0.98)

    def result(self, model=None, optimizer=None):
        """Adam's first moment stands for the gradients: it is a weighted sum of every minibatch's."""
        moments = [optimizer.state[w]["exp_avg"].flatten()[::97] for w in model.parameters()] if optimizer else None
        peak = torch.cuda.max_memory_allocated() if GPU else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        turns = [turn for episode in self.episodes for turn in episode.turns]
        return {
            "seconds": self.seconds,
            "peak_gb": peak / 1e9,
            "turns": len(turns),
            "reply_tokens": sum(len(turn.response) for turn in turns),
            "gradient": moments and torch.cat(moments).cpu().numpy(),
        }


def stock_kernels():
    """PyTorch's own matrix products and attention, everywhere but in the engine."""
    suits = onednn._suits
    onednn._suits = lambda *tensors: torch.is_inference_mode_enabled() and suits(*tensors)


def never_unmap():
    """A baseline's logits are larger than what we keep in the heap. Keeping those too makes it faster."""
    heap.set_allocator(heap.MMAP_MAX, 0)


def ours(workload, layout, *overrides):
    work = Measurement(workload, layout, *overrides)
    if not workload.onednn:
        stock_kernels()
    config = work.config
    method, options = config.method.resolve("method")
    trainer = Trainer(config, method(options, config, work.suite), [work.tasks] * 2, None)
    optimizer = trainer.learner.optimizer.inner[0]
    work.warm_up(trainer.iterate, trainer.reference, optimizer)
    with work.timed("total"):
        metrics = asyncio.run(trainer.iterate(1))
    work.seconds = {name[5:]: value for name, value in metrics.items() if name.startswith("time/")} | work.seconds
    result = work.result(trainer.agent.policy.model, optimizer)
    assert round(metrics["rollout/turns"] * len(work.episodes)) == result["turns"] and not metrics["rollout/overflows"]
    if "analyzer/wait" in metrics:
        work.seconds["analyzer wait"] = metrics["analyzer/wait"]
    return result


def recipe(workload, layout, for_speed=True):
    if for_speed:  # and not for memory
        never_unmap()
    work = Measurement(workload, layout)
    stock_kernels()
    trainer = Recipe(work.config, work.suite, workload.row_budget)
    work.warm_up(lambda step: trainer.iterate(work.tasks, step, work.timed), trainer.reference, trainer.optimizer)
    with work.timed("total"):
        update = asyncio.run(trainer.iterate(work.tasks, 1, work.timed))
    result, seconds = work.result(trainer.model, trainer.optimizer), work.seconds
    if for_speed:  # recomputation changes the update alone
        trainer.recompute = False
        with work.timed("update, no recomputation"):
            update()
        seconds["total, no recomputation"] = seconds["total"] - seconds["update"] + seconds["update, no recomputation"]
    return result


def _peer(workload, dtype):
    never_unmap()
    work = Measurement(workload, "compact")
    prompter = Prompter(work.config.prompt, Template("compact"), work.suite, work.chat)
    model = AutoModelForCausalLM.from_pretrained(work.chat.tokenizer.name_or_path, dtype=dtype, device_map=device())
    return work, model, [transcript(prompter, one) for one in work.episodes]


def transformers(workload, sampler):
    work, model, transcripts = _peer(workload, torch.bfloat16 if GPU else torch.float32)
    SAMPLERS[sampler](model, [[(turns[0][0][:8], turns[0][1][:2])] for turns in transcripts])
    with work.timed("rollout"):
        SAMPLERS[sampler](model, transcripts)
    return work.result()


def trl(workload, sampler):
    work, model, transcripts = _peer(workload, torch.float32)
    rewards = [episode.total_reward for episode in work.episodes]
    settings = (workload.group, SAMPLERS[sampler], workload.trl_batch, work.folder.name, work.timed)
    optimizer = trl_iteration(model, work.chat.tokenizer, transcripts, rewards, *settings)
    work.seconds["update"] = work.seconds["total"] - work.seconds["rollout"]
    return work.result(model, optimizer)

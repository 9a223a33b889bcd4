"""The training loop: tasks -> rollout -> skills -> scorer -> credit -> learner -> weights back to the engine."""

import asyncio
import contextlib
import copy
from collections.abc import Sequence

from tqdm import trange

from opid.agent import Agent
from opid.config import Config
from opid.episodes import episodes_path, load_groups, save_groups
from opid.errors import OpidError
from opid.evaluation import Evaluator, Result
from opid.files import staged
from opid.iteration import Iteration
from opid.learner import Learner
from opid.method import Method
from opid.metrics import MetricsLog, rollout_metrics, sampler_gap
from opid.records import Group
from opid.run_folder import RunFolder, read_json, write_json
from opid.schedule import TaskSchedule
from opid.suite import open_suite


class Trainer:
    def __init__(self, config: Config, method: Method, schedule: TaskSchedule, evaluator: Evaluator) -> None:
        self.config, self.method, self.schedule, self.evaluator = config, method, schedule, evaluator
        self.run = RunFolder(config.out)
        self.agent = Agent(config, method.suite, config.model.name)
        self.reference = None
        if method.uses_reference and config.loss.kl_weight:
            self.reference = copy.deepcopy(self.agent.policy).requires_grad_(False)
        self.learner = Learner(self.agent.policy, config.optim, self.agent.accelerator)
        method.attach(self.learner)
        self.step = self.run.step
        if self.step:
            method.load_state_dict(self.run.load_checkpoint(self.agent.accelerator.load_state))
        self.agent.engine.wake()

    async def iterate(self, step: int) -> dict[str, float]:
        config, agent, method = self.config, self.agent, self.method
        it = Iteration(step, config.seed, agent.actor(config.rollout.temperature), agent.policy, self.reference)
        with it.timed("total"):
            with it.timed("rollout"):
                groups = await self.rollout(it)
            agent.engine.sleep()
            passes = method.passes(it, groups)
            with it.timed("update"):
                losses = self.learner.update(passes, step, it.seed("minibatches"))
            agent.engine.wake()
            if config.save.episodes_every and step % config.save.episodes_every == 0:
                save_groups(episodes_path(config.out, step), groups)
        if config.eval.every and step % config.eval.every == 0:
            with it.timed("validation"):
                result = await self.evaluator.validate(agent, step)
            it.metrics |= {f"validation/{name}": result[name] for name in ("success", "score", "turns")}
        return rollout_metrics(groups) | losses | sampler_gap(passes) | it.metrics

    async def rollout(self, it: Iteration) -> Sequence[Group]:
        state = copy.deepcopy(self.method.state_dict())
        try:
            groups = await (self.replay(it) if self.config.replay else self.method.rollout(it, self.schedule[it.step]))
        except (asyncio.CancelledError, OpidError):  # the weights are still those of the last finished iteration
            self.method.load_state_dict(state)
            self.checkpoint()
            raise
        if not any(episode.trainable for group in groups for episode in group.episodes):
            raise (
                it.actor.fault_error()
                if it.actor.faults
                else OpidError("every episode was over before its first turn.")
            )
        return groups

    async def replay(self, it: Iteration) -> Sequence[Group]:
        assert self.config.replay
        groups = load_groups(episodes_path(self.config.replay, it.step))
        episodes = [episode for group in groups for episode in group.episodes if episode.trainable]
        if any(self.agent.chat.decode(turn.response.tolist()) != turn.text for e in episodes for turn in e.turns):
            raise OpidError(
                f"the episodes in {self.config.replay} were sampled with another tokenizer than model.name's."
            )
        await asyncio.gather(*(self.method.annotate(it, episode) for episode in episodes))
        return groups

    async def train(self) -> None:
        config, first = self.config, self.step + 1
        steps = trange(
            first, config.steps + 1, initial=self.step, total=config.steps, desc=config.out.name, disable=None
        )
        with contextlib.closing(MetricsLog(config.out, first)) as log, steps:
            for step in steps:
                metrics = await self.iterate(step)
                log.write(step, metrics)
                steps.set_postfix(success=f"{metrics['success']:.2f}", refresh=False)
                self.step = step
                if step % config.save.every == 0:
                    self.checkpoint()
        self.checkpoint()
        if self.run.exported_step != self.step:
            with staged(self.run.model) as folder:
                self.agent.export(folder)
                write_json(folder / "opid.json", {"step": self.step})

    def checkpoint(self) -> None:
        if self.step > self.run.step:
            write = self.agent.accelerator.save_state
            self.run.save_checkpoint(self.step, self.method.state_dict(), write, self.config.save.keep)


async def train(config: Config) -> tuple[dict[str, Result], dict[str, Result]]:
    """Train, or resume, and return the evaluations from before and after, by split."""
    run = RunFolder(config.out)
    run.check(config)
    for step in range(run.step + 1, config.steps + 1):
        if config.replay and not episodes_path(config.replay, step).exists():
            raise OpidError(
                f"{config.replay} has no saved episodes for iteration {step}. Check replay, or lower steps."
            )
    async with contextlib.AsyncExitStack() as stack:
        suite = stack.enter_context(contextlib.closing(open_suite(config.env)))
        schedule, evaluator = TaskSchedule(suite, config), Evaluator(config, suite, validation=config.eval.every > 0)
        method_class, options = config.method.resolve("method")
        method = method_class(options, config, suite)
        stack.push_async_callback(method.close)
        await method.check()
        stack.enter_context(run.open(config))

        trainer = Trainer(config, method, schedule, evaluator)
        if config.eval.before and not trainer.step:
            await evaluator.run(trainer.agent, 0, ".untrained")
        await trainer.train()
        after = await evaluator.run(trainer.agent, trainer.step) if config.eval.after else {}
    saved = {name: config.out / "eval" / f"{name}.untrained.json" for name in evaluator.cases}
    return {name: read_json(path) for name, path in saved.items() if path.exists()}, after

"""Plays every task of a split once. It needs a model and a config: no trainer and no analyzer."""

import contextlib
import itertools
import random
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import fmean

import orjson
from tqdm import tqdm

from opid import ranks
from opid.agent import Agent
from opid.config import Config
from opid.config_file import is_run
from opid.driver import Driver
from opid.errors import OpidError
from opid.files import set_aside
from opid.records import Task
from opid.results import Result, figures_of, summarize
from opid.rollout import derive_seed
from opid.run_folder import RunFolder, write_json
from opid.schedule import split_tasks
from opid.suite import Suite, open_suite


class Evaluator:
    """Lists its tasks when it is made, so that a bad split is refused before a model loads."""

    def __init__(self, config: Config, suite: Suite, validation: bool = False, options: object = None) -> None:
        """`options` are those of a method in training, so that both use one skill source."""
        self.config, self.max_turns = config, config.rollout.max_turns or suite.max_turns
        self.splits = config.eval.splits or list(suite.eval_splits)
        self.validation_split = config.eval.validation_split or self.splits[0]
        wanted = self.splits + [self.validation_split] * validation
        self.tasks = {split: self._limited(split_tasks(suite, split)) for split in wanted}
        method, own = config.method.resolve("method")
        tasks = [task for split in self.tasks.values() for task in split]
        views = {} if issubclass(method, Driver) else method.evaluation_views(options or own, config, suite)
        self.views = {name: {task.id: view(task) for task in tasks} for name, view in views.items()}
        self.cases = {".".join(filter(None, case)): case for case in itertools.product(self.splits, self.views)}

    def _limited(self, tasks: list[Task]) -> list[Task]:
        # A sample and not the head: sorted lists keep one type together.
        tasks = sorted(tasks, key=lambda task: task.id)
        chosen = random.Random(0).sample(tasks, min(self.config.eval.limit or len(tasks), len(tasks)))
        return sorted(chosen, key=lambda task: task.id)

    async def validate(self, agent: Agent, step: int) -> Result:
        return await self.play(agent, self.validation_split, next(iter(self.views)), step)

    def seed(self, task: Task) -> int:
        return derive_seed("eval", self.config.eval.seed, task.id)

    async def play(self, agent: Agent, split: str, view: str, step: int) -> Result:
        actor = agent.actor(self.config.eval.temperature)

        async def attempt(task: Task) -> Result:
            return figures_of(await actor.play(task, self.seed(task), self.views[view][task.id]))

        skills = getattr(self.config.method, "skills", None) if view else None
        return await self.measure(split, attempt, step=step, view=view, skills=skills)

    async def measure(self, split: str, attempt: Callable[[Task], Awaitable[Result]], **settings: object) -> Result:
        """`attempt` on every task. It returns `figures_of` an episode, and anything else worth keeping."""
        config = self.config

        async def outcome(task: Task) -> Result:
            figures = await attempt(task)
            bar.update()
            return {"id": task.id, "type": task.type} | figures

        share = len(self.tasks[split][:: ranks.count()])
        with tqdm(total=share, desc=split, unit="task", leave=False, disable=True if ranks.rank() else None) as bar:
            outcomes = await ranks.share_out(outcome, self.tasks[split])
        if not (played := [outcome for outcome in outcomes if "fault" not in outcome]):
            raise OpidError(f"the set-up failed in every episode of {split}: {outcomes[0]['fault']}")
        by_type = defaultdict(list)
        for one in played:
            by_type[one["type"]].append(one)
        types = {name: summarize(members) for name, members in sorted(by_type.items())}
        settings = config.model_dump(mode="json", include={"model", "env", "prompt"}) | settings
        settings |= {
            "temperature": config.eval.temperature,
            "seed": config.eval.seed,
            "held_out_types": config.rollout.held_out_types,
            "limit": config.eval.limit,
            "max_turns": self.max_turns,
            "max_tokens": config.rollout.max_tokens,
        }
        return {
            "split": split,
            **summarize(played),
            "mean_over_types": fmean(figures["success"] for figures in types.values()),
            "types": types,
            **self._by_familiarity(played),
            "settings": settings,
            "faults": [outcome for outcome in outcomes if "fault" in outcome],
            "tasks": played,
        }

    def _by_familiarity(self, played: list[Result]) -> Result:
        held_out = self.config.rollout.held_out_types
        parts = {"id": [one for one in played if one["type"] not in held_out]}
        parts["ood"] = [one for one in played if one["type"] in held_out]
        return {name: summarize(part) for name, part in parts.items() if held_out and part}

    async def run(self, agent: Agent, step: int, suffix: str = "") -> dict[str, Result]:
        results = {}
        for name, (split, view) in self.cases.items():
            results[name] = await self.play(agent, split, view, step)
            self.save(name + suffix, results[name])
        return results

    def save(self, name: str, result: Result) -> None:
        ranks.on_main(lambda: _save(self.config.out / "eval" / f"{name}.json", result))


def _save(path: Path, result: Result) -> None:
    """A result under other settings is moved aside, not overwritten."""
    if path.exists() and orjson.loads(path.read_bytes()).get("settings") != result["settings"]:
        set_aside(path)
    write_json(path, result)


async def evaluate(config: Config, trained: Path | None = None) -> dict[str, Result]:
    """Score the model of the run folder `trained`, or else `model.name` untrained."""
    model, step = config.model.name, 0
    if trained:
        run = RunFolder(trained)
        if run.exported_step is None or run.exported_step < run.step:
            raise OpidError(
                f"{trained} has not finished. Resume it, or end it here: opid train {trained} steps={run.step}"
            )
        model, step = str(run.model), run.exported_step
    # In a run's folder, the plain file name belongs to the trained model.
    suffix = ".untrained" if is_run(config.out) and not trained else ""
    with contextlib.closing(open_suite(config.env)) as suite:
        evaluator = Evaluator(config, suite)
        agent = Agent(config, suite, model)
        async with agent.awake():
            return await evaluator.run(agent, step, suffix)

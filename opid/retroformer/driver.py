"""Runs the stages in order, and compares the ways to retry. Heavy imports wait until the config has been checked."""

import contextlib
import functools
import gc
from pathlib import Path
from typing import Any, get_args

from opid import ranks
from opid.agent import Agent, check_four_bit
from opid.config import Config
from opid.driver import Driver
from opid.errors import OpidError
from opid.evaluation import Evaluator
from opid.retroformer import options
from opid.retroformer.store import Record, StageFolder, pairs_of, read_buffer
from opid.retroformer.wording import Wording
from opid.retry import Journal
from opid.rollout import derive_seed
from opid.run_folder import RunFolder, read_json, write_json
from opid.schedule import TaskSchedule
from opid.suite import Suite, open_suite

NEEDS = {"sft": ["sft"], "retroformer": ["ppo"], "best_of_n": ["ppo", "reward"]}  # stages, by variant


def check_usable(records: list[Record]) -> str:
    pairs, helpful = len(pairs_of(records)), sum(record.rating > 0 for record in records)
    counts = f"{len(records)} reflections, {helpful} of them helpful, in {pairs} usable pairs"
    if not records:
        raise OpidError("the actor failed no task, so there are no usable pairs. Raise method.collect.tasks.")
    if not (pairs and helpful):
        raise OpidError(
            f"the buffer holds {counts}. Training needs a reflection that raised the return, and a failure whose two "
            "reflections led to different returns. Raise method.collect.tasks, which keeps all that was played. Or, "
            "in another out, use an actor that sometimes succeeds, or raise method.reflector.temperature."
        )
    return counts


class Retroformer(Driver):
    Options = options.Options

    def __init__(self, settings: options.Options, config: Config) -> None:
        super().__init__(settings, config)
        if config.replay:
            raise OpidError("Retroformer does not read replay. Name other runs in method.buffers.")
        Wording(settings.reflector, config.prompt)
        self.folders = {stage: StageFolder(config, stage) for stage in get_args(options.Stage)}

    async def train(self) -> str:
        config, wanted, run = self.config, self.options.stages, RunFolder(self.config.out)
        check_four_bit(options.reflector_config(config), training=True)
        ranks.on_main(lambda: run.check(config))
        for folder in self.folders.values():
            ranks.on_main(folder.check_settings)
        from opid.loop import check_setup
        from opid.report.page import report_after_training
        from opid.retroformer import stages

        ranks.on_main(lambda: check_setup(config, run))
        evaluates = "ppo" in wanted and config.eval.after
        with contextlib.ExitStack() as stack:
            if "collect" in wanted or evaluates:  # the other stages need no environment
                suite = stack.enter_context(contextlib.closing(open_suite(config.env)))
            evaluator = Evaluator(config, suite) if evaluates else None
            ranks.on_main(lambda: stack.enter_context(run.open(config)))
            if "collect" in wanted:
                await self.collect(suite)
            records = ranks.on_main(self.records)
            lines, digest = [f"collect: {check_usable(records)}"], derive_seed(records)
            for name in [name for name in ("sft", "reward", "ppo") if name in wanted]:
                folder = self.folders[name]
                if not ranks.on_main(functools.partial(folder.begin, digest)):
                    figures = await getattr(stages, name)(config, folder, records)
                    ranks.on_main(functools.partial(write_json, folder.result, figures))
                    gc.collect()  # a learner is a cycle, and holds a model
                lines.append(f"{name}: {describe(ranks.on_main(functools.partial(read_json, folder.result)))}")
            if evaluator:
                lines.append(await self.compare(suite, evaluator, trained=True))
            ranks.on_main(lambda: report_after_training(config.out))
        return "\n".join([*lines, f"The run is in {config.out}"])

    def records(self) -> list[Record]:
        own, others = self.config.out, self.options.buffers
        runs = others if others and not (own / "buffer.json").exists() else [own, *others]
        return [record for run in dict.fromkeys(runs) for record in read_buffer(run)]

    async def collect(self, suite: Suite) -> None:
        from opid.retroformer.trials import collect

        config, folder, path = self.config, self.folders["collect"], self.config.out / "buffer.json"
        tasks = TaskSchedule(suite, config).tasks
        extent = [self.options.collect.tasks, self.options.collect.retries, derive_seed(tasks)]
        if ranks.on_main(lambda: folder.begin() and path.exists() and read_json(folder.result)["extent"] == extent):
            return
        agent = Agent(self.config, suite, self.config.model.name)
        async with agent.awake():
            records = await collect(config, agent, tasks, Journal(folder.path / "episodes"))
        ranks.on_main(lambda: write_json(path, {"records": [record._asdict() for record in records]}))
        ranks.on_main(lambda: write_json(folder.result, {"extent": extent}))

    def describe_cost(self, gpus: int) -> str:
        """The most: every trial fails, and PPO's reward model is as large as a critic."""
        from opid.dry_run import describe_memory

        memory = describe_memory(options.reflector_config(self.config), gpus, reference=True, critic=True)
        with contextlib.closing(open_suite(self.config.env)) as suite:
            tasks = min(self.options.collect.tasks, len(TaskSchedule(suite, self.config).tasks))
        return f"{memory}\n# Episodes to collect: at most {tasks * (1 + 2 * self.options.collect.retries):,}"

    async def evaluate(self, trained: Path | None) -> str:
        with contextlib.closing(open_suite(self.config.env)) as suite:
            return await self.compare(suite, Evaluator(self.config, suite), bool(trained))

    async def compare(self, suite: Suite, evaluator: Evaluator, trained: bool) -> str:
        from opid.retroformer.trials import Comparison, plot
        from opid.tables import read_tables, render

        done = {name for name, folder in self.folders.items() if trained and folder.result.exists()}
        possible = [name for name in get_args(options.Variant) if done.issuperset(NEEDS.get(name, ()))]
        if lacking := [name for name in self.options.variants if name not in possible]:
            raise OpidError(
                f"method.variants={lacking[0]} needs a run folder that has finished {NEEDS[lacking[0]][0]}."
            )
        agent = Agent(self.config, suite, self.config.model.name)
        async with agent.awake():
            comparison = Comparison(self.config, agent, evaluator)
            results = {variant: await comparison.run(variant) for variant in self.options.variants or possible}
        folder = self.config.out / "eval"
        for split in evaluator.splits:
            shown = {variant: by_split[split] for variant, by_split in results.items()}
            ranks.on_main(functools.partial(plot, folder / f"{split}.retries.png", split, shown))
        files = [folder / f"{split}.retries.{variant}.json" for split in evaluator.splits for variant in results]
        return f"{ranks.on_main(lambda: render(read_tables(files)))}\nThe results and their plot are in {folder}"


def describe(figures: dict[str, Any]) -> str:
    counts = ", ".join(
        f"{value} {name.replace('_', ' ')}"
        for name, value in figures.items()
        if type(value) is int and name != "format"
    )
    if "accuracy" not in figures:
        return counts
    low, high = figures["interval"]
    return f"{counts}, ranked right in {figures['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%})"

"""What skills do for students: one episode per task and arm, with no memo and no retries."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Sequence
from itertools import chain
from statistics import StatisticsError, correlation, fmean, median
from typing import Any

from opid.agent import Agent
from opid.config import Config
from opid.errors import OpidError
from opid.evaluation import Evaluator
from opid.reading import read_text
from opid.records import Skills, Task
from opid.results import Result, describe, figures_of
from opid.rollout import Actor
from opid.schedule import split_tasks
from opid.skills.bank import split_front_matter
from opid.skills.bank_source import BankSource
from opid.spark.evidence import reward_of
from opid.spark.library import folder_name
from opid.spark.options import SparkOptions
from opid.spark.runs import FIRST_TRY, Ranked, best_by_type, rank
from opid.suite import Suite, open_suite

SAME = "same_task"
Pair = dict[str, Any]  # a student and a task: the skill's PDI and group, and the outcome in each arm that was played


def spearman(xs: Sequence[float], ys: Sequence[float]) -> float | None:
    """Ties share their mean rank. None if either side is constant."""

    def ranked(values: Sequence[float]) -> list[int]:
        ordered = sorted(values)
        return [bisect.bisect_left(ordered, value) + bisect.bisect_right(ordered, value) for value in values]

    try:
        return correlation(ranked(xs), ranked(ys))
    except StatisticsError:
        return None


def difference(pairs: Sequence[Pair], arm: str, other: str) -> Result:
    """Over the pairs that both arms played. `pass_gain` is the share of the other's failures that `arm` passes."""
    both = [(pair[arm], pair[other]) for pair in pairs if arm in pair and other in pair]
    rescued = [ours["success"] for ours, theirs in both if not theirs["success"]]
    gains = {name: fmean(a[name] - b[name] for a, b in both) if both else None for name in ("reward", "success")}
    return {"n": len(both), **gains, "failed": len(rescued), "pass_gain": fmean(rescued) if rescued else None}


def compare(pairs: Sequence[Pair]) -> Result:
    scored = [pair for pair in pairs if pair["pdi"] is not None and "generated" in pair and "baseline" in pair]
    gains = [round(pair["generated"]["reward"] - pair["baseline"]["reward"], 9) for pair in scored]  # so that ties tie
    result = {
        f"{arm} - {other}": difference(pairs, arm, other)
        for arm, other in (("generated", "baseline"), ("supplied", "baseline"), ("generated", "supplied"))
    }
    for group in ("first try", "low PDI", "high PDI"):
        result[f"  {group}"] = difference([pair for pair in pairs if pair["group"] == group], "generated", "baseline")
    return {"gains": result, "spearman": spearman([pair["pdi"] for pair in scored], gains), "n_spearman": len(scored)}


def _lines(title: str, result: Result) -> list[str]:
    lines = [f"  {title:34}{'pairs':>6}{'reward':>9}{'pass rate':>11}  pass-gain rate"]
    for name, gain in result["gains"].items():
        if gain["n"]:
            rescued = f"{gain['pass_gain']:.1%} of {gain['failed']}" if gain["failed"] else "-"
            lines.append(f"    {name:32}{gain['n']:6}{gain['reward']:+9.3f}{gain['success']:+11.1%}  {rescued}")
    rho = "undefined" if result["spearman"] is None else f"{result['spearman']:+.3f}"
    return [*lines, f"    Spearman of PDI with gain: {rho}, over {result['n_spearman']} pairs"]


def _supplier(path: str | None, config: Config, suite: Suite) -> Callable[[Task], str]:
    if not path and (hasattr(suite, "supplied_skill") or not suite.bank):
        return getattr(suite, "supplied_skill", lambda task: "")
    return functools.partial(
        BankSource(BankSource.Options(path=path, uncovered="general"), config, suite).text, evaluating=True
    )


class Transfer:
    """Chooses every task and its skills when it is made, so that a mistake shows before a model loads."""

    def __init__(self, options: SparkOptions, config: Config, suite: Suite) -> None:
        self.config, self.suite, self.folder = config, suite, options.transfer.runs or config.out / "tasks"
        trained = config.rollout.split
        runs, own = rank(self.folder), {task.id: task for task in split_tasks(suite, trained)}
        self.cut = median([one.pdi for one in runs if one.pdi is not None] or [0])
        explored, runs = {one.task for one in runs}, [one for one in runs if one.task in own and one.has_skill]
        if not runs:
            raise OpidError(f"{self.folder} has no skill for any task of {config.env.name}'s split {trained}.")
        for one in runs:
            one.type = own[one.task].type
        best, self.skills = best_by_type(runs), {one.task: one for one in reversed(runs)}
        splits = config.eval.splits or [split for split in suite.eval_splits if split != trained and suite.tasks(split)]
        self.splits = [trained, *splits]
        listed = self._evaluator(config.model.name).tasks
        self.cases, self.listed = {SAME: [own[id] for id in sorted(self.skills)]}, {s: len(listed[s]) for s in splits}
        for split in splits:
            self.cases[split] = [task for task in listed[split] if task.type in best and task.id not in explored]
            self.skills |= {task.id: best[task.type] for task in self.cases[split]}
        tasks, supplied = list(chain(*self.cases.values())), _supplier(options.transfer.supplied, config, suite)
        self.arms = {
            "baseline": {task.id: "" for task in tasks},
            "generated": {task.id: split_front_matter(read_text(self.skills[task.id].skill))[1] for task in tasks},
            "supplied": {task.id: text for task in tasks if (text := supplied(task))},
        }

    def _evaluator(self, student: str) -> Evaluator:
        values = self.config.model_dump()
        values["model"]["name"], values["eval"]["splits"] = student, self.splits
        return Evaluator(Config.parse(values), self.suite)

    def _pair(self, student: str, task: Task, skill: Ranked) -> Pair:
        by_pdi = None if skill.pdi is None else "high PDI" if skill.pdi > self.cut else "low PDI"
        group = "first try" if skill.reason == FIRST_TRY else by_pdi
        return {"student": student, "id": task.id, "skill": skill.task, "pdi": skill.pdi, "group": group}

    async def _play(self, evaluator: Evaluator, actor: Actor, arm: str, task: Task) -> Result:
        episode = await actor.play(task, evaluator.seed(task), Skills(bank=self.arms[arm][task.id]))
        crowded = any(turn.overflowed for turn in episode.turns)
        return figures_of(episode) | {"reward": reward_of(episode), "overflowed": crowded}

    async def student(self, name: str, lines: dict[str, list[str]]) -> dict[str, list[Pair]]:
        evaluator, pairs = self._evaluator(name), {}
        agent = Agent(evaluator.config, self.suite, evaluator.config.model.name)
        async with agent.awake():
            for case, tasks in self.cases.items():
                pairs[case] = {task.id: self._pair(name, task, self.skills[task.id]) for task in tasks}
                for arm, texts in self.arms.items():
                    evaluator.tasks[case] = [task for task in tasks if task.id in texts]
                    if not evaluator.tasks[case]:
                        continue
                    play = functools.partial(self._play, evaluator, agent.actor(self.config.eval.temperature), arm)
                    result = await evaluator.measure(case, play, arm=arm, runs=str(self.folder))
                    result["reward"] = fmean(one["reward"] for one in result["tasks"])
                    evaluator.save(f"transfer/{case}.{arm}.{folder_name(name)}", result)
                    for one in result["tasks"]:
                        pairs[case][one["id"]][arm] = {key: one[key] for key in ("reward", "success")}
                    cut = sum(one["overflowed"] for one in result["tasks"])
                    warning = f", {cut} of them cut to fit prompt.max_tokens" if cut else ""
                    lines[case].append(f"  {name}, {arm}: reward {result['reward']:.3f}, {describe(result)}{warning}")
        return {case: list(by_id.values()) for case, by_id in pairs.items()}

    async def run(self, students: list[str]) -> str:
        lines = {SAME: ["Same task: each skill on the task that it came from"]}
        for split, count in self.listed.items():
            lines[split] = [f"Held out, {split}: the {len(self.cases[split])} of {count} tasks whose type has a skill"]
        played, cases = {name: await self.student(name, lines) for name in students}, {}
        for case in filter(self.cases.get, self.cases):
            pairs = [pair for name in played for pair in played[name][case]]
            each = {name: compare(played[name][case]) for name in played}
            cases[case] = compare(pairs) | {"students": each, "pairs": pairs}
            lines[case] += _lines("all students", cases[case])
        settings = self.config.model_dump(mode="json", include={"env", "prompt", "rollout", "eval", "method"})
        summary = {"settings": settings | {"students": students}, "median_pdi": self.cut, "cases": cases}
        self._evaluator(students[0]).save("transfer/summary", summary)
        return "\n".join([*chain(*lines.values()), f"The results are in {self.config.out / 'eval' / 'transfer'}"])


async def transfer(options: SparkOptions, config: Config) -> str:
    with contextlib.closing(open_suite(config.env)) as suite:
        return await Transfer(options, config, suite).run(options.transfer.students or [config.model.name])

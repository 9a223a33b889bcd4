"""Retries each task with a memo until it passes, and distils a skill from it."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import orjson
from tqdm import tqdm

from opid import ranks
from opid.agent import Agent
from opid.client import NoReply
from opid.config import Config
from opid.errors import OpidError
from opid.files import write_atomically
from opid.prompts import Template
from opid.records import Episode, Skills, Task
from opid.retry import Journal, Retries, Trial
from opid.rollout import Actor, derive_seed
from opid.run_folder import RunFolder, write_json
from opid.schedule import TaskSchedule
from opid.spark.evidence import attempt_of, blocks, transcript
from opid.spark.library import folder_name, write_library
from opid.spark.options import SparkOptions
from opid.spark.proxy import proxy_history
from opid.spark.runs import Proxy, Run, rank, table
from opid.spark.text import FAILED, checks, without_strategy
from opid.spark.writer import Writer
from opid.suite import Suite, open_suite

MAX_FAULTS = 2


class ExplorationFolder(RunFolder):
    free = ("prompt.max_tokens", "method.task", "method.general_skill", "method.writer.", "method.transfer.")

    @property
    def step(self) -> int:
        return int((self.path / "journal").exists())  # the settings are fixed once an attempt has been paid for


def chosen_tasks(options: SparkOptions, config: Config, suite: Suite) -> list[Task]:
    tasks, by_type = {task.id: task for task in TaskSchedule(suite, config).tasks}, defaultdict(list)
    if unknown := [id for id in options.task_ids if id not in tasks]:
        raise OpidError(f"method.task_ids: {unknown[0]} is not a task to train on in {config.rollout.split}.")
    for id in sorted(tasks, key=lambda id: derive_seed(config.seed, id)):
        by_type[tasks[id].type].append(id)
    sample = (id for ids in by_type.values() for id in ids[: options.tasks_per_type])
    return [tasks[id] for id in sorted(set(options.task_ids or sample))]


class Exploration:
    """Of one task. A note is a memo, the proxy's verdict on it, and the calls that wrote it."""

    def __init__(self, task: Task, options: SparkOptions, config: Config, actor: Actor, writer: Writer) -> None:
        self.task, self.options, self.actor, self.writer = task, options, actor, writer
        self.seed, self.journal = derive_seed(config.seed, task.id), Journal(config.out / "journal")
        self.folder = config.out / "tasks" / folder_name(task.id)
        self.faults: list[tuple[int, Episode]] = []  # each with its place among the attempts

    async def reflect(self, failed: Sequence[Trial], seed: int) -> dict[str, Any]:
        memos, episode = [trial.note["memo"] for trial in failed[1:]], failed[-1].episode
        attempts = [attempt_of(trial.episode, number) for number, trial in enumerate(failed)]
        previous = memos[-1] if memos else ""
        # With no verifier to say what went wrong, only the observations can.
        seen = "" if checks(episode.final_observation, FAILED) else transcript(episode)
        memo, calls = await self.writer.memo(
            len(failed), seed, task=self.task, memo=previous, attempt=attempts[-1], transcript=seen
        )
        memos.append(memo or previous)
        return {"memo": memos[-1], "proxy": proxy_history(memos, attempts, self.options.proxy)[-1], "calls": calls}

    def remember(self, notes: Sequence[dict[str, Any]]) -> Skills:
        memo, used = notes[-1]["memo"], len(notes) + len(self.faults)
        level = notes[-1]["proxy"]["level"] if self.options.proxy.mode == "intervene" else None
        shown, left = without_strategy(memo) if level == "strong" else memo, self.options.attempts - used
        return Skills(bank=Template("spark_retry").render(memo=shown, level=level, attempt=used + 1, left=left))

    async def attempts(self) -> list[Trial]:
        """A fault uses up an attempt and gets no reflection. The journal brings the loop back to where it was."""
        while True:
            retries = self.options.attempts - 1 - len(self.faults)
            loop = Retries(self.actor, self.reflect, self.remember, retries, self.journal)
            trials = [branches[0] for branches in await loop.run(self.task, self.seed)]
            if not trials[-1].episode.fault or len(self.faults) + 1 == MAX_FAULTS or len(trials) > retries:
                for place, episode in self.faults:
                    trials.insert(place, Trial(None, episode))
                return trials
            self.faults.append((len(trials) - 1 + len(self.faults), trials[-1].episode))

    async def run(self) -> str:
        """Explore, distil and save. Returns what went wrong with the set-up or the writer, if anything."""
        if (self.folder / "SKILL.md").exists():
            return ""
        trials = await self.attempts()
        notes, last = [trial.note for trial in trials if trial.note], trials[-1].episode
        if any(turn.overflowed for trial in trials for turn in trial.episode.turns[:1]):
            tqdm.write(f"opid: {self.task.id}'s first observation was cut. Raise prompt.max_tokens.", sys.stderr)
        memos, proxy = [note["memo"] for note in notes] or [""], self.options.proxy
        settings = {"enabled": proxy.mode != "off", "observe_only": proxy.mode == "observe", "method": proxy.measure}
        settings |= proxy.model_dump(exclude={"mode", "measure"})
        run = Run(
            task_name=self.task.id,
            task_type=self.task.type,
            max_retries=self.options.attempts,
            memo_history=memos[:-1],
            exploration_memo=memos[-1],
            attempts=[attempt_of(trial.episode, number) for number, trial in enumerate(trials)],
            pdi=Proxy(history=[note["proxy"] for note in notes], **settings),
        )
        write_json(self.folder / "attempts.json", run.model_dump())
        skill, calls = "", list[dict[str, Any]]()
        if last.success:
            evidence, description = blocks(run, last, self.actor.suite), f"For tasks such as: {self.task.text[:300]}"
            skill, calls = await self.writer.skill(self.task.type, description, self.seed, blocks=evidence)
        self._log(run, trials, calls, bool(skill))
        if skill:  # last, since it marks the task as done
            write_atomically(self.folder / "SKILL.md", skill.encode())
        return last.fault or (f"no skill was saved, as {calls[-1]['problem']}" if calls and not skill else "")

    def _log(self, run: Run, trials: list[Trial], skill_calls: list[dict[str, Any]], has_skill: bool) -> None:
        records = []
        for trial, attempt in zip(trials, run.attempts):
            if trial.note:
                records += [{"type": "reflect_call"} | call for call in trial.note["calls"]]
                records.append({"type": "pdi_snapshot"} | trial.note["proxy"])
            shown = {"retry_block": trial.episode.skills.bank, "output": transcript(trial.episode)}
            records.append({"type": "execution_result"} | attempt.model_dump() | shown)
        records += [{"type": "skill_gen_call"} | call for call in skill_calls]
        summary = {"format": run.format, "task_name": run.task_name, "passed": bool(run.passing), "skill": has_skill}
        lines = (orjson.dumps(record) + b"\n" for record in [*records, {"type": "task_summary"} | summary])
        write_atomically(self.folder / "trajectory.jsonl", b"".join(lines))


async def explore(options: SparkOptions, config: Config) -> str:
    folder, problems = ExplorationFolder(config.out), list[str]()

    async def noted(subject: str, work: Any) -> None:
        try:
            problem = await work
        except NoReply as error:
            problem = f"the writer's endpoint failed: {error}"
        problems.extend([f"{subject}: {problem}"] if problem else [])
        bar.update()

    if ranks.count() > 1:
        raise OpidError("SPARK trains nothing, and runs its tasks concurrently in one process. Start it without ranks.")
    folder.check(config)
    async with contextlib.AsyncExitStack() as stack:
        suite = stack.enter_context(contextlib.closing(open_suite(config.env)))
        tasks, writer = chosen_tasks(options, config, suite), Writer(options.writer, config)
        stack.push_async_callback(writer.client.close)
        await writer.client.check({})
        stack.enter_context(folder.open(config))
        agent = Agent(config, suite, config.model.name)
        await stack.enter_async_context(agent.awake())
        actor = agent.actor(config.rollout.temperature)
        bar = stack.enter_context(tqdm(total=len(tasks) + 1, desc="explore", unit="task", leave=False))
        await ranks.share_out(lambda one: noted(one.id, Exploration(one, options, config, actor, writer).run()), tasks)
        runs = rank(config.out / "tasks") if any(config.out.glob("tasks/*/attempts.json")) else []
        library = config.out / "library"
        await noted("the general skill", write_library(runs, library, writer if options.general_skill else None))
    levels, spent = [level for one in runs for level in one.levels[1:]], writer.spent
    report = (
        f"{table(runs, config.out / 'tasks')}\n"
        f"{sum(one.has_skill for one in runs)} of {len(runs)} explored tasks have a skill. The proxy fired at "
        f"{sum(map(bool, levels))} of {len(levels)} steps. The writer took {spent['calls']} calls, "
        f"{spent['prompt_tokens']:,} prompt tokens and {spent['completion_tokens']:,} completion tokens."
    ) + f"\nThe bank is {library}. To measure transfer: opid evaluate {config.out}" * library.exists()
    if problems:
        advice = "The same command tries these again, and repeats nothing else. The keys in method.writer may change."
        raise OpidError("\n".join(["some work is unfinished.", report, *sorted(problems), advice]))
    return report

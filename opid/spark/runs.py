"""Explored tasks on disk, in the authors' layout, and their offline ranking by the Posterior Distillation Index:

PDI = z(execution grounding) - z(plan copying) - z(memo ossification),    z across the skills being compared
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from pydantic import Field

from opid.errors import OpidError
from opid.reading import Record, read_record, read_text
from opid.run_folder import FORMAT
from opid.skills.grounding import psi
from opid.spark.text import FACTS, STRATEGY, combined_z, failure_psi, section

FIRST_TRY = "it passed at the first try, with no memo"


class Attempt(Record):
    attempt: int = 0
    status: str
    reward: float = 0.0
    agent_commands: str = ""
    test_summary: str = ""
    n_passed: int = 0
    n_tests: int = 0
    model_config = {"str_strip_whitespace": False}


class Proxy(Record):
    history: list[dict[str, Any]] = []
    model_config = {"extra": "allow"}  # its settings


class Run(Record):
    """`attempts.json`. The authors' files have no `format` or `task_type`."""

    format: int = Field(default=FORMAT, le=FORMAT)
    task_name: str = ""
    task_type: str = ""
    max_retries: int = 0
    memo_history: list[str] = []
    exploration_memo: str = ""
    attempts: list[Attempt]
    pdi: Proxy = Proxy()  # the authors' name, though it holds no PDI
    model_config = {"str_strip_whitespace": False}

    @property
    def memos(self) -> list[str]:
        return [*self.memo_history, self.exploration_memo] if self.memo_history or self.exploration_memo else []

    @property
    def failures(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.status not in ("PASS", "INFRA_ERROR")]

    @property
    def passing(self) -> Attempt | None:
        return next((attempt for attempt in self.attempts if attempt.status == "PASS"), None)


class Features(NamedTuple):
    phi_exec: float
    phi_plan: float
    phi_oss: float


def features(memos: Sequence[str], failed_summaries: Sequence[str], commands: str, skill: str) -> Features:
    steps = zip((section(memo, FACTS) for memo in memos), failed_summaries)
    repeats = [(psi(a[0], b[0]) + failure_psi(a[1], b[1])) / 2 for a, b in pairwise(steps)]
    plans = "\n".join(section(memo, STRATEGY) for memo in memos)
    return Features(psi(commands, skill), psi(plans, skill), fmean(repeats or [0.0]))


@dataclass
class Ranked:
    folder: Path
    task: str = ""
    type: str = ""
    has_skill: bool = False
    levels: Sequence[Any] = ()  # of the proxy's interventions, by step
    features: Features | None = None
    pdi: float | None = None
    reason: str = ""  # why there is no PDI

    @property
    def skill(self) -> Path:
        return self.folder / "SKILL.md"


def _read(folder: Path) -> Ranked:
    one = Ranked(folder)
    try:
        run = read_record(Run, folder / "attempts.json")
        skill = read_text(one.skill) if one.skill.exists() else ""
    except OpidError as error:  # one damaged run does not cost the ranking of the others
        print(f"opid: {folder} cannot be read, so the others are ranked without it.", file=sys.stderr)
        return Ranked(folder, reason=str(error))
    one.task, one.type, one.has_skill = run.task_name or folder.name, run.task_type, bool(run.passing and skill.strip())
    one.levels = [step.get("level") for step in run.pdi.history]
    if not run.passing:
        one.reason = f"none of its {len(run.attempts)} attempts passed, so it has no skill"
    elif not one.has_skill:
        one.reason = "it passed, but has no SKILL.md"
    elif not any(run.memos):
        one.reason = "no memo was written after its failures" if run.failures else FIRST_TRY
    else:
        summaries = [attempt.test_summary for attempt in run.failures]
        one.features = features(run.memos, summaries, run.passing.agent_commands, skill)
    return one


def rank(folder: Path) -> list[Ranked]:
    """Every run below `folder`, as one cohort: the highest PDI first, then those that have none."""
    if not (runs := [_read(path.parent) for path in sorted(folder.rglob("attempts.json"))]):
        raise OpidError(f"{folder} holds no attempts.json. `opid skills explore CONFIG` writes one for each task.")
    cohort = [one for one in runs if one.features]
    for one, pdi in zip(cohort, combined_z([one.features for one in cohort if one.features])):
        if len(cohort) > 1:
            one.pdi = pdi
        else:
            one.reason = "PDI compares skills, and this is the only one with a memo"
    return sorted(runs, key=lambda one: (one.pdi is None, -(one.pdi or 0)))


def best_by_type(runs: Sequence[Ranked]) -> dict[str, Ranked]:
    """The skill with the highest PDI. One that has none counts as average, which is 0."""
    ordered = sorted((one for one in runs if one.has_skill), key=lambda one: -(one.pdi or 0))
    return dict(sorted({one.type: one for one in reversed(ordered)}.items()))


def table(runs: Sequence[Ranked], folder: Path) -> str:
    lines = [f"{'rank':>4} {'PDI':>7} {'exec':>6} {'plan':>6} {'oss':>6}  run"]
    for place, one in enumerate(runs, 1):
        head = f"{place:4} {one.pdi:+7.3f}" if one.pdi is not None else f"{'-':>4} {'-':>7}"
        values = [f"{value:6.3f}" for value in one.features] if one.features else [f"{'-':>6}"] * 3
        name = one.folder.relative_to(folder).as_posix() if one.folder != folder else folder.resolve().name
        lines.append(" ".join([head, *values, f" {name}"]) + (f": no PDI, as {one.reason}" if one.reason else ""))
    return "\n".join(lines)

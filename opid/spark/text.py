"""The measures that PDI and its proxy are made of, and the parts of a memo and a test summary that they compare."""

import re
from collections.abc import Sequence
from statistics import fmean, pstdev

from opid.skills.grounding import psi, tokens

FACTS, ERRORS, STRATEGY = "Verified Facts", "Current Error Pattern", "Next Strategy"
MEMO_SECTIONS = ("Attempts Log", "Commands From Last Attempt", FACTS, ERRORS, STRATEGY)
PASSED, FAILED = "✓", "✗"


def overlap(a: set[str], b: set[str]) -> float:
    return len(a & b) / max(1, len(a | b))


def jaccard(a: str, b: str) -> float:
    return overlap(set(tokens(a)), set(tokens(b)))


def coverage(source: str, target: str) -> float:
    wanted = set(tokens(target))
    return len(wanted.intersection(tokens(source))) / max(1, len(wanted))


def combined_z(features: Sequence[Sequence[float]]) -> list[float]:
    """z(execution) - z(plan) - z(ossification) of each row, with z taken down the columns."""

    def z(values: Sequence[float]) -> list[float]:
        mean, std = fmean(values), pstdev(values)
        return [(value - mean) / std if std >= 1e-12 else 0.0 for value in values]

    return [execution - plan - ossification for execution, plan, ossification in zip(*map(z, zip(*features)))]


def _section(title: str) -> str:
    return rf"(?s)### {title}[ \t\r]*(?=\n)(.*?)(?=\n### |\Z)"  # an empty section does not swallow the next one


def section(memo: str, title: str) -> str:
    return found[1].strip() if (found := re.search(_section(title), memo)) else ""


def without_strategy(memo: str) -> str:
    return re.sub(r"\n{3,}", "\n\n", re.sub(_section(STRATEGY), "", memo)).strip()


def checks(summary: str, mark: str) -> list[str]:
    """The distinct checks with this mark, in order, messages included."""
    lines = (line.strip() for line in summary.splitlines())
    return list(dict.fromkeys(line.removeprefix(mark).strip() for line in lines if line.startswith(mark)))


def failure_psi(summary_a: str, summary_b: str) -> float:
    return psi(" ".join(checks(summary_a, FAILED)), " ".join(checks(summary_b, FAILED)))


def signature(summary: str, status: str) -> str:
    """What tells one kind of failure from another."""
    failed = checks(summary, FAILED)
    return (re.split(r":\s", failed[0].partition(" - ")[0])[0].strip() if failed else status).lower()

"""SPARK's measure of how alike two texts are, which every hindsight method also logs for its own skills."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from opid.records import Episode

SMOOTHING = 0.002


def tokens(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def psi(a: str, b: str) -> float:
    """1 - the Jensen-Shannon divergence of smoothed word counts, in nats: from 1 - ln 2 to 1. It is 0 below 2 words."""
    first, second = Counter(tokens(a)), Counter(tokens(b))
    if len(words := first.keys() | second.keys()) < 2:
        return 0.0
    total_a, total_b = (counts.total() + SMOOTHING * len(words) for counts in (first, second))
    shares = (((first.get(w, 0) + SMOOTHING) / total_a, (second.get(w, 0) + SMOOTHING) / total_b) for w in words)
    # An exact sum, since a set's order differs between processes.
    return 1 - math.fsum(p * math.log(2 * p / (p + q)) + q * math.log(2 * q / (p + q)) for p, q in shares) / 2


def grounding(episodes: Sequence[Episode]) -> dict[str, float]:
    """SPARK's execution grounding: how near the words of hindsight skills are to their own episodes' commands."""
    values: dict[str, list[float]] = {"skill/episode_grounding": [], "skill/step_grounding": []}
    for episode in episodes:
        if analysis := episode.analysis:
            commands = "\n".join(dict.fromkeys(turn.action for turn in episode.turns))
            for found, skill in zip(values.values(), (analysis.episode_skill, " ".join(analysis.step_skills.values()))):
                found += [psi(commands, skill)] if skill else []
    return {name: fmean(found) for name, found in values.items() if found}

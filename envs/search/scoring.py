"""Exact match and F1, as the QA benchmarks define them."""

import re
import string
from collections import Counter
from collections.abc import Sequence

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)  # ASCII only, and no space is left behind
_CLOSED_ANSWERS = ("yes", "no", "noanswer")


def normalize(text: str) -> str:
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split())


def exact_match(prediction: str, answers: Sequence[str]) -> bool:
    return normalize(prediction) in map(normalize, answers)


def f1(prediction: str, answers: Sequence[str]) -> float:
    return max(_f1(normalize(prediction), normalize(answer)) for answer in answers)


def _f1(prediction: str, answer: str) -> float:
    if prediction != answer and (prediction in _CLOSED_ANSWERS or answer in _CLOSED_ANSWERS):
        return 0.0
    ours, theirs = Counter(prediction.split()), Counter(answer.split())
    shared = (ours & theirs).total()
    return 2 * shared / (ours.total() + theirs.total()) if shared else 0.0

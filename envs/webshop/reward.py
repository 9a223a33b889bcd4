"""The score of a purchase, quirks included: type * (attributes + options + price that match) / (all asked for)."""

import difflib
import functools
import json
import re
from collections.abc import Iterable
from pathlib import Path

from .catalogue import Product
from .goals import Goal, Wanted

COLORS: list[str] = json.loads(Path(__file__).with_name("colors.json").read_bytes())


def score(goal: Goal, target: Product, bought: Product, chosen: Iterable[str], price: float) -> float:
    texts = [text.lower() for text in (bought.title, bought.description, " ".join(bought.bullets))]
    hits = sum(
        any(wanted in text for text in texts) or _matches(bought.attributes, wanted) for wanted in goal.attributes
    )
    values = [_reduce_to_color(value) for value in chosen]
    hits += sum(_matches(values, _reduce_to_color(wanted)) for wanted in goal.options)
    return (hits + (price <= goal.cap)) / (len(goal.attributes) + len(goal.options) + 1) * type_match(target, bought)


def type_match(target: Product, bought: Product) -> float:
    shared = len(set(target.nouns) & set(bought.nouns)) / len(target.nouns) if target.nouns else 0.2
    if shared < 0.1:
        return 0.1 if shared else 0.0
    related = bought.query == target.query or len(set(bought.categories) & set(target.categories)) >= 2
    return 1.0 if shared > 0.2 or related else 0.5


def _reduce_to_color(option: Wanted) -> str:
    """`in` looks inside a string but only at the members of a pair, so a synthetic goal keeps `black1901` while the
    shopper's choice becomes `black`. That makes some goals impossible, in the original too."""
    return next((color for color in COLORS if color in option), str(option))


def _matches(offered: Iterable[str], wanted: str) -> bool:
    return any(token_set_ratio(text, wanted) > 85 for text in offered)


@functools.lru_cache(maxsize=4096)
def token_set_ratio(first: str, second: str) -> int:
    """0..100, as thefuzz computes it with difflib. RapidFuzz's ratio is another number."""
    ours, theirs = (
        set(re.sub(r"\W", " ", re.sub("[\x80-\xff]", "", text)).lower().split()) for text in (first, second)
    )
    if not ours or not theirs:
        return 0
    if ours <= theirs or theirs <= ours:
        return 100
    common = sorted(ours & theirs)
    texts = [" ".join(common + sorted(rest)) for rest in (set(), ours - theirs, theirs - ours)]
    pairs = ((texts[0], texts[1]), (texts[0], texts[2]), (texts[1], texts[2]))
    return round(100 * max(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs))

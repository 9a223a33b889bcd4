"""Goals as the original builds them from a seed, their types, and the ways to split them."""

import hashlib
import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .thinning import farthest_points

# Skill0.5's categories: the first with a keyword anywhere in the text, even inside a word.
KEYWORDS = {
    "apparel": "shirt dress jacket pant coat sweater blouse clothing clothes",
    "footwear": "shoe boot sneaker sandal heel slipper footwear",
    "electronics": "laptop phone computer tablet charger cable headphone speaker camera electronic",
    "accessories": "necklace ring bracelet earring watch jewelry bag purse wallet",
    "home_decor": "furniture lamp curtain pillow bedding decor candle vase rug",
    "beauty_health": "cream lotion shampoo conditioner moisturizer serum makeup beauty vitamin supplement",
}
_CATEGORY_OF = {word: name for name, words in KEYWORDS.items() for word in words.split()}
NO_CAP = 1_000_000.0
GOALS_PER_HELD_OUT_PRODUCT = 20

Wanted = str | tuple[str, str]  # a human goal gives an option's value, a synthetic one its name and value


class Request(NamedTuple):
    """An instruction before a seed has given it a price cap."""

    product: int
    text: str
    attributes: list[str]
    options: list[str] | dict[str, list[str]]  # human: the values asked for; synthetic: all that the product offers


class Goal(NamedTuple):
    product: int
    text: str
    attributes: list[str]
    options: Sequence[Wanted]
    cap: float


def category(text: str) -> str:
    text = text.lower()
    return next((name for word, name in _CATEGORY_OF.items() if word in text), "other")


def make_goals(requests: Iterable[Request], prices: NDArray[np.float64], rng: random.Random) -> list[Goal]:
    """In product order. `rng` must be the generator that has just drawn `prices`."""
    goals = []
    for product, text, attributes, options in requests:
        above = range(int(prices[product] // 10) * 10 + 10, 1000, 10)[:4]
        cap = float(max(rng.sample(above, 2))) if len(above) >= 2 else NO_CAP
        suffix = f", and price lower than {cap:.2f} dollars" if cap != NO_CAP else ""
        if isinstance(options, list):
            goals.append(Goal(product, text.strip(".") + suffix, attributes, options, cap))
            continue
        for pairs in itertools.product(*([(name, value) for value in options[name]] for name in sorted(options))):
            wanted = " with " + ", and ".join(map(": ".join, pairs)) if pairs else ""
            goals.append(Goal(product, text + wanted + suffix, attributes, pairs, cap))
    return goals


def split_by_position(count: int, with_dev: bool) -> dict[str, Sequence[int]]:
    """The papers' split. Goals of one product fall on both sides."""
    goals = range(count)
    if with_dev:
        return {"train": goals[1500:], "dev": goals[500:1500], "test": goals[:500]}
    return {"train": goals[500:], "test": goals[:500]}


def split_as_skill05(
    goals: Sequence[Goal], embed: Callable[[list[str]], NDArray[np.float32]]
) -> dict[str, Sequence[int]]:
    """By position, with the crowded type `other` thinned to a varied sample."""

    def thinned(indices: range, size: int) -> list[int]:
        other = [index for index in indices if category(goals[index].text) == "other"]
        if len(other) <= size:
            return list(indices)
        start = random.Random(0).randrange(len(other))
        kept = {other[row] for row in farthest_points(embed([goals[index].text for index in other]), size, start)}
        return sorted(set(indices) - set(other) | kept)

    everything = range(len(goals))
    return {"train": thinned(everything[1500:], 1000), "test": thinned(everything[:1500], 100)}


def split_by_product(goals: Sequence[Goal]) -> dict[str, Sequence[int]]:
    """No product is in two splits, and no seed changes which products are held out.

    A held-out product gives only a few of its goals, since some have hundreds and would decide the score alone.
    """
    by_product = defaultdict(list)
    for index, goal in enumerate(goals):
        by_product[goal.product].append(index)
    products = iter(sorted(by_product, key=lambda product: hashlib.sha256(b"%d" % product).digest()))

    def hold_out(size: int) -> list[int]:
        offered = (index for product in products for index in by_product[product][:GOALS_PER_HELD_OUT_PRODUCT])
        return list(itertools.islice(offered, size))

    test, dev = hold_out(min(500, len(goals) // 4)), hold_out(min(200, len(goals) // 10))
    return {"train": [index for product in products for index in by_product[product]], "dev": dev, "test": test}

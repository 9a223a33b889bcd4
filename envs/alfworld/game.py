"""A game's fixed facts, under the names that the player sees, and the reader for `game.tw-pddl` files."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import orjson

from opid import OpidError

TASK_TYPES = {
    "pick_and_place_simple": "place",
    "look_at_obj_in_light": "look",
    "pick_clean_then_place_in_recep": "clean",
    "pick_heat_then_place_in_recep": "heat",
    "pick_cool_then_place_in_recep": "cool",
    "pick_two_obj_and_place": "two",
}
APPLIANCES = {"clean": "sinkbasin", "heat": "microwave", "cool": "fridge"}
TREATED = {"clean": "isclean", "heat": "ishot", "cool": "iscool"}


class Goal(NamedTuple):
    kind: str  # a value of TASK_TYPES
    object: str  # a type, such as "apple"
    target: str  # a receptacle's type, or the lamp's


class Game:
    """Read-only, and shared by all episodes of a task. Facts are lower-case tuples: (predicate, identifier, ...)."""

    def __init__(self, facts: Iterable[Sequence[str]], goal: Goal, task: str, help_text: str) -> None:
        self.goal, self.task, self.help_text = goal, task, help_text
        table = defaultdict(set)
        for predicate, *identifiers in facts:
            table[predicate].add(tuple(identifiers))
        self.can_contain = {(_type(holder), _type(held)) for holder, held in table.pop("cancontain", ())}
        name = _display_names({identifier for rows in table.values() for row in rows for identifier in row})

        def pairs(predicate: str) -> list[tuple[str, str]]:
            return [(name[first], name[second]) for first, second in sorted(table[predicate])]

        types = {row[0]: row[1] for row in table["objecttype"] | table["receptacletype"]}
        self.type = {shown: _type(types.get(raw, "")) for raw, shown in name.items()}  # a few objects have none
        # Lists are printed in the order of the raw identifiers, which puts "drawer 3" before "drawer 2".
        self.rank = {shown: rank for rank, shown in enumerate(name.values())}
        self.start = pairs("atlocation")[0][1]
        self.location = dict(pairs("receptacleatlocation"))
        self.receptacles_at = _grouped(pairs("receptacleatlocation"))
        self.contents = _grouped(pairs("inreceptacle"))
        self.objects_at = _grouped(pairs("objectatlocation"))
        self.carried_in = _grouped(pair for pair in pairs("inreceptacleobject") if pair[0] != pair[1])
        self.traits = {(predicate, name[row[0]]) for predicate, rows in table.items() for row in rows if len(row) == 1}


def _type(identifier: str) -> str:
    return identifier.removesuffix("type")


def _display_names(identifiers: set[str]) -> dict[str, str]:
    """Identifier -> "drawer 3", in sorted order. Within one base name the numbers run downwards."""
    bases = {raw: raw.partition("_bar_")[0] + ("basin" if "basin" in raw else "") for raw in sorted(identifiers)}
    left, names = Counter(bases.values()), {}
    for raw, base in bases.items():
        names[raw] = f"{base} {left[base]}"
        left[base] -= 1
    return names


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for member, key in pairs:
        groups.setdefault(key, []).append(member)
    return groups


class GameFile:
    """A `game.tw-pddl` file. Listing a split needs only `solvable` and `task`, so the facts are parsed on demand."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            fields = orjson.loads(path.read_bytes())
            self.solvable = bool(fields.get("solvable"))
            self.grammar, self.problem = str(fields["grammar"]), str(fields["pddl_problem"])
        except (OSError, ValueError, KeyError, AttributeError) as error:
            raise self._broken(repr(error)) from None

    def _broken(self, why: str) -> OpidError:
        return OpidError(f"{self.path} is not a usable ALFWorld game ({why}). Run `opid data alfworld` for a new copy.")

    def _find(self, pattern: str, text: str, what: str) -> str:
        if found := re.search(pattern, text, re.DOTALL):
            return found[1]
        raise self._broken(f"it has no {what}")

    @property
    def task(self) -> str:
        if "move {o} to {r}" not in self.grammar:
            raise self._broken("it has the wording from before ALFWorld 0.4, with `put` in place of `move`")
        return self._find(r'Your task is to: ([^\n]*)"', self.grammar, "task sentence")

    def game(self) -> Game:
        state, _, goal = self.problem.lower().partition("(:init")[2].partition("(:goal")
        facts = [fact.split() for fact in re.findall(r"\((\w[^()]*)\)", state)]
        help_text = self._find(r'template :: "help";\s*feedback :: "\n(.*?)";', self.grammar, "help command")
        try:
            return Game(facts, self._goal(goal), self.task, help_text)
        except (IndexError, ValueError) as error:
            raise self._broken(f"its facts are malformed: {error}") from None

    def _goal(self, text: str) -> Goal:
        wanted = self._find(r"\(objecttype \?o1? (\w+)type\)", text, "goal object")
        if "(istoggled" in text:
            return Goal("look", wanted, self._find(r"\(objecttype \?ot (\w+)type\)", text, "goal lamp"))
        kind = next((verb for verb, state in TREATED.items() if f"({state}" in text), "place")
        target = self._find(r"\(receptacletype \?r (\w+)type\)", text, "goal receptacle")
        return Goal("two" if "?o2" in text else kind, wanted, target)

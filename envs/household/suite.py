"""Generates a game from its id alone, so that the splits are the same in every run."""

import functools
import random
from collections.abc import Iterator
from typing import Literal

from opid import Section, Task

from ..alfworld.game import APPLIANCES, TASK_TYPES, Game, Goal
from ..alfworld.suite import RoomSuite
from .tables import FURNITURE, ITEMS, LAMP_STANDS, OPENABLE, SENTENCES

SPLIT_SIZES = {"train": 6000, "dev": 180, "test": 300}
FULLNESS = {"small": (0.1, 0.3), "medium": (0.3, 0.6), "full": (0.6, 1.0), "mixed": (0.1, 1.0)}
HELP = "Commands: go to, open, close, take, move, clean, heat, cool, slice, use, examine, look, inventory.\n"


class Household(RoomSuite):
    class Options(Section):
        rooms: Literal["small", "medium", "full", "mixed"] = "mixed"
        """How much furniture a room has. `full` is about the size of an ALFWorld room."""

    splits = tuple(SPLIT_SIZES)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._listed = functools.cache(self._list)

    def tasks(self, split: str) -> list[Task]:
        self.check_split(split)
        return list(self._listed(split))

    def _list(self, split: str) -> list[Task]:
        ids = [f"{split}/{number:04d}" for number in range(SPLIT_SIZES[split])]
        return [Blueprint(id, self.options.rooms).task for id in ids]

    def load_game(self, id: str) -> Game:
        blueprint = Blueprint(id, self.options.rooms)
        return Game(blueprint.facts(), blueprint.goal, blueprint.task.text, HELP)


class Blueprint:
    """A room and a goal that can be reached in it. Task types take turns, so that every split is balanced."""

    def __init__(self, id: str, rooms: str) -> None:
        rng = self.rng = random.Random(id)
        task_type, kind = list(TASK_TYPES.items())[int(id.partition("/")[2]) % len(TASK_TYPES)]
        suitable = {"look": ["bedroom", "lounge"], "clean": ["kitchen", "kitchen", "bathroom"]}
        room = "kitchen" if kind in ("heat", "cool") else rng.choice(suitable.get(kind, list(FURNITURE)))
        self.items, self.fullness = ITEMS[room], rng.uniform(*FULLNESS[rooms])
        self.furniture = {
            name: max(int(position < 4), sum(rng.random() < self.fullness for _ in range(most)))
            for position, (name, most) in enumerate(FURNITURE[room].items())
        }
        able = [name for name, item in self.items.items() if kind not in APPLIANCES or f"{kind}able" in item.traits]
        wanted = rng.choice([name for name in able if len(self._places(name)) > 1])
        targets = [place for place in self._places(wanted) if place != APPLIANCES.get(kind)]
        self.goal = Goal(kind, wanted, "desklamp" if kind == "look" else rng.choice(targets))
        self.task = Task(id, task_type, rng.choice(SENTENCES[kind]).format(object=wanted, target=self.goal.target))

    def _places(self, item: str) -> list[str]:
        return [place for place in self.items[item].places if self.furniture[place]]

    def facts(self) -> Iterator[tuple[str, ...]]:
        rng, goal = self.rng, self.goal
        yield "atlocation", "agent", "door"
        for name, count in self.furniture.items():
            for receptacle in (_identifier(name, number) for number in range(count)):
                yield "receptacletype", receptacle, f"{name}type"
                yield "receptacleatlocation", receptacle, f"loc_bar_{receptacle}"
                if name in OPENABLE:
                    yield "openable", receptacle
        for name, item in self.items.items():
            yield from (("cancontain", f"{place}type", f"{name}type") for place in item.places)
            count = sum(rng.random() < 0.15 + 0.35 * self.fullness for _ in range(3))
            places = self._places(name)
            if name == goal.object:  # enough of them, and none where the task wants it
                count = max(count, 2 if goal.kind == "two" else 1)
                places = [place for place in places if place != goal.target]
            for number in range(count):
                yield from self._put(name, number, places, ["pickupable", *item.traits])
        if stands := [place for place in LAMP_STANDS if self.furniture.get(place)]:
            yield from self._put("desklamp", 0, stands, ["toggleable"])

    def _put(self, name: str, number: int, places: list[str], traits: list[str]) -> Iterator[tuple[str, ...]]:
        place = self.rng.choices(places, weights=[0.6**rank for rank in range(len(places))])[0]
        thing, receptacle = _identifier(name, number), _identifier(place, self.rng.randrange(self.furniture[place]))
        yield "objecttype", thing, f"{name}type"
        yield "inreceptacle", thing, receptacle
        yield "objectatlocation", thing, f"loc_bar_{receptacle}"
        yield from ((trait, thing) for trait in traits)


def _identifier(name: str, number: int) -> str:
    """As ALFWorld writes them: a basin is a part of its sink or bathtub."""
    return f"{name.removesuffix('basin')}_bar_{number:02d}_bar_{name}"

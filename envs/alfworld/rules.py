"""The rule analyzer. It reads only what an episode shows: the task sentence, observations and listed commands."""

import re
from collections.abc import Sequence

from opid import Analysis, Episode, Task

from .game import APPLIANCES, TASK_TYPES, Goal

SEARCH = "search"  # the advice when any place that has not been searched will do
SEARCH_SKILL = "Search a place that you have not searched yet."
GENERAL_SKILL = "Search each place once. Open what is closed. Take only what the task names."
_PLANS = {
    "place": "Find the {object} and take it. Move it to the {target}.",
    "look": "Find the {object} and take it. Find the {target} and use it.",
    "two": "Find one {object} and move it to the {target}. Then bring another.",
} | {
    verb: f"Find the {{object}} and take it. {verb.title()} it with the {appliance}. Move it to the {{target}}."
    for verb, appliance in APPLIANCES.items()
}
_NOUNS = re.compile(r"(\w+) (?:and put (?:it|them) )?(?:in|on|with the|under the) (\w+)\.?$")
_THING = re.compile(r"\ba (\w+ \d+)")


def read_goal(task: Task) -> Goal:
    nouns = _NOUNS.search(task.text.strip())
    if not nouns:
        raise ValueError(f"the task {task.text!r} is not one of ALFWorld's templated sentences")
    return Goal(TASK_TYPES[task.type], nouns[1], nouns[2])


def plan(goal: Goal) -> str:
    return _PLANS[goal.kind].format(object=goal.object, target=goal.target)


def step_skill(advice: str) -> str:
    return SEARCH_SKILL if advice == SEARCH else f"Now {advice}."


def type_of(thing: str) -> str:
    return thing.rpartition(" ")[0]


class Tracker:
    """What a careful player knows so far, and what it would do next."""

    def __init__(self, goal: Goal) -> None:
        self.goal = goal
        self.receptacles: list[str] = []  # each type in counting order
        self.seen: dict[str, list[str]] = {}  # receptacle -> contents, for those searched
        self.at = ""
        self.held = ""
        self.treated: set[str] = set()
        self.commands: Sequence[str] = ()

    def observe(self, observation: str, commands: Sequence[str]) -> None:
        self.commands = commands
        if not self.receptacles:
            names = _THING.findall(observation)
            self.receptacles = sorted(names, key=lambda name: (type_of(name), int(name.split()[1])))
        if found := re.match(r"You arrive at (\w+ \d+)", observation):
            self.at = found[1]
        if found := re.search(r"(?:On the|The) (\w+ \d+)(?: is open\. In it)?, you see (.*)", observation):
            self.seen[found[1]] = _THING.findall(found[2])
        elif found := re.match(r"You pick up the (\w+ \d+) from the (\w+ \d+)", observation):
            self.held = found[1]
            self.seen = {place: [t for t in things if t != self.held] for place, things in self.seen.items()}
        elif found := re.match(r"You move the (\w+ \d+) to the (\w+ \d+)", observation):
            self.held = ""
            self.seen.setdefault(found[2], []).append(found[1])
        elif found := re.match(r"You (clean|heat|cool) the (\w+ \d+)", observation):
            if found[1] == self.goal.kind:
                self.treated.add(found[2])
            elif "clean" not in (found[1], self.goal.kind):  # heating undoes cooling, and the reverse
                self.treated.discard(found[2])

    def unsearched(self) -> list[str]:
        return [place for place in self.receptacles if place not in self.seen and f"go to {place}" in self.commands]

    def sought(self) -> str:
        """The type of thing that a search is for."""
        return self.goal.target if type_of(self.held) == self.goal.object else self.goal.object

    def advice(self) -> str:
        """The next command, or SEARCH."""
        kind, wanted, _ = self.goal
        if self.held and type_of(self.held) != wanted:
            return self._listed(f"move {self.held} to ") or self._search()
        if not self.held:
            return self._fetch()
        if kind == "look":
            return self._light()
        if kind in APPLIANCES and self.held not in self.treated:
            return self._listed(f"{kind} {self.held} with ") or self._reach(self._first(APPLIANCES[kind]))
        return self.deliver()

    def deliver(self) -> str:
        destination = self._stocked() or self._first(self.goal.target)
        return self._listed(f"move {self.held} to {destination}", whole=True) or self._reach(destination)

    def _fetch(self) -> str:
        stocked = self._stocked()
        for place in sorted(self.seen, key=lambda place: place != self.at):
            for thing in self.seen[place]:
                if type_of(thing) == self.goal.object and place != stocked:
                    return self._listed(f"take {thing} from {place}", whole=True) or self._reach(place)
        return self._search()

    def _light(self) -> str:
        lamp = self.goal.target
        places = [place for place, things in self.seen.items() if lamp in map(type_of, things)]
        return self._listed(f"use {lamp} ") or (self._reach(places[0]) if places else self._search())

    def _stocked(self) -> str:
        """In a task for two objects, the target that already holds one."""
        kind, wanted, target = self.goal
        stocked = (p for p, things in self.seen.items() if type_of(p) == target and wanted in map(type_of, things))
        return next(stocked, "") if kind == "two" else ""

    def _first(self, kind: str) -> str:
        """The receptacle of a type that the player stands at, or else the first one."""
        return next((place for place in [self.at, *self.receptacles] if type_of(place) == kind), "")

    def _reach(self, place: str) -> str:
        return self._listed(f"go to {place}", whole=True) or self._listed(f"open {place}", whole=True) or self._search()

    def _search(self) -> str:
        return (self.at not in self.seen and self._listed(f"open {self.at}", whole=True)) or SEARCH

    def _listed(self, start: str, whole: bool = False) -> str:
        if whole:
            return start if start in self.commands else ""
        return next((command for command in self.commands if command.startswith(start)), "")

    def follows(self, action: str, advice: str) -> bool:
        """Whether an action is as good as the advice. Which of two mugs, or of two shelves, rarely matters."""
        if advice == SEARCH:
            return action in self.commands and action.removeprefix("go to ") in self.unsearched()
        if action not in self.commands or (advice.startswith("go to") and not self.held) or self.goal.kind == "two":
            return action == advice
        return re.sub(r"\d+", "", action) == re.sub(r"\d+", "", advice)


def analyze(episode: Episode, max_step_skills: int) -> Analysis:
    """The task's plan, and the right move at the first turns that missed it."""
    tracker = Tracker(read_goal(episode.task))
    missed = {}
    for index, turn in enumerate(episode.turns):
        tracker.observe(turn.observation, turn.commands)
        if not tracker.follows(turn.action, advice := tracker.advice()):
            missed[index] = step_skill(advice)
    summary = f"{'Won' if episode.success else 'Failed'} in {len(episode.turns)} turns, {len(missed)} of them wasted."
    return Analysis(plan(tracker.goal), dict(list(missed.items())[:max_step_skills]), summary)

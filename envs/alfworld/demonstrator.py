"""A scripted player for warm starts. Left alone it plays badly on purpose; shown a skill, it plays well.

A model trained on it knows the syntax and can follow a skill, yet has much to learn from its own episodes.
"""

import random
from collections.abc import Sequence

from opid import Skills, Task
from opid.records import Move

from .engine import Room
from .game import APPLIANCES
from .rules import GENERAL_SKILL, SEARCH, Tracker, plan, read_goal, step_skill, type_of

WANDER = 0.2  # chance of going to any place at all, whatever the situation
FUMBLE = 0.15  # chance of any listed command, drawn by verb
STALL = 0.02  # chance of heading for the place where it already stands, which does nothing
SKIP_TREATMENT = 0.6  # chance of heading for the target with an object that is not yet clean, hot or cool
HUNCH = 0.6  # chance that a search tries the right type of place, which teaches where things are kept


class Demonstrator:
    def __init__(self, task: Task, room: Room, rng: random.Random) -> None:
        self.room, self.rng = room, rng
        self.tracker = Tracker(read_goal(task))
        outline = plan(self.tracker.goal._replace(object="object", target="target"))
        views = [("", 1.0), (outline, 0.7), (f"{outline}\n{GENERAL_SKILL}", 0.2)]
        bank, self.carelessness = rng.choices(views, weights=[8, 1, 1])[0]
        self.skills = Skills(bank=bank)

    def act(self, turn_observation: str, commands: Sequence[str]) -> Move:
        tracker, rng = self.tracker, self.rng
        tracker.observe(turn_observation, commands)
        advice = tracker.advice()
        move = Move(self._blunder() or self._carry_out(advice))
        if rng.random() < (0.3 if advice == SEARCH else 0.6):  # decisive turns are the rarer ones
            move.with_skills[Skills(episode=plan(tracker.goal))] = self._carry_out(advice)
        if rng.random() < 0.1:
            move.with_skills[Skills(step=step_skill(advice))] = self._carry_out(advice)
        return move

    def _blunder(self) -> str:
        tracker, rng = self.tracker, self.rng
        draw = rng.random() / self.carelessness
        if draw < WANDER:
            return self._any("go")
        if draw < WANDER + FUMBLE:
            return self._any(rng.choice(sorted({command.split()[0] for command in tracker.commands})))
        if draw < WANDER + FUMBLE + STALL and tracker.at:
            return f"go to {tracker.at}"
        holds_it = type_of(tracker.held) == tracker.goal.object
        if holds_it and tracker.goal.kind in APPLIANCES and rng.random() < SKIP_TREATMENT * self.carelessness:
            return self._carry_out(tracker.deliver())
        return ""

    def _any(self, verb: str) -> str:
        return self.rng.choice([command for command in self.tracker.commands if command.startswith(verb)] or ["look"])

    def _carry_out(self, advice: str) -> str:
        if advice != SEARCH:
            return advice
        places = self.tracker.unsearched()
        if not places:
            return self._any("go")
        sought = self.tracker.sought()
        likely = [place for place in places if sought in map(type_of, self.room.contents[place])]
        if likely and self.rng.random() < HUNCH:
            kind = type_of(self.rng.choice(likely))
        else:
            kind = self.rng.choice(sorted(set(map(type_of, places))))
        return "go to " + next(place for place in places if type_of(place) == kind)

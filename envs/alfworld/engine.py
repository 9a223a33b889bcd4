"""One episode of a game: state, admissible commands and feedback, word for word as the official engine gives them."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from opid import Step

from .game import APPLIANCES, TREATED, Game

BANNER = "-= Welcome to TextWorld, ALFRED! =-\n\n"
TASK_LEAD = "\n\nYour task is to: "
WIN_REWARD = 10.0
_TREATMENT_AT = {"sink": "clean"} | {appliance: verb for verb, appliance in APPLIANCES.items()}


def _listing(items: list[str]) -> str:
    if len(items) < 2:
        return items[0] if items else "nothing"
    return f"{', '.join(items[:-1])}, and {items[-1]}"


class Room:
    def __init__(self, game: Game) -> None:
        self.game = game
        self.reset()

    def reset(self) -> Step:
        game = self.game
        self.location = game.start
        self.held: str | None = None
        self.traits = set(game.traits)
        # An object can be in several receptacles at once, so these are facts and not a tree.
        self.contents = {receptacle: set(game.contents.get(receptacle, ())) for receptacle in game.location}
        self.lying_at = {(thing, place) for place, things in game.objects_at.items() for thing in things}
        self.taken_from: set[tuple[str, str]] = set()
        view = f"You are in the middle of a room. Looking quickly around you, you see {self._some(game.location)}."
        return self._report(BANNER + view + TASK_LEAD + game.task)

    def step(self, action: str) -> Step:
        if self.last.done:
            return Step(self.last.observation, self.last.commands, score=1.0, done=True, success=True)
        effect = self.effects.get(action.strip())
        return self._report(effect() if effect else "Nothing happens.")

    def _report(self, observation: str) -> Step:
        self.effects: dict[str, Callable[[], str]] = dict(self._admissible())
        won = self._won()
        self.last: Step = Step(observation, sorted(self.effects), WIN_REWARD * won, float(won), won, won)
        return self.last

    @property
    def here(self) -> list[str]:
        return self.game.receptacles_at.get(self.location, [])

    def _is(self, trait: str, thing: str) -> bool:
        return (trait, thing) in self.traits

    def _shut(self, receptacle: str) -> bool:
        return self._is("openable", receptacle) and not self._is("opened", receptacle)

    def _some(self, things: Iterable[str]) -> str:
        return _listing([f"a {thing}" for thing in sorted(things, key=self.game.rank.__getitem__)])

    def _admissible(self) -> Iterator[tuple[str, Callable[[], str]]]:
        game, held = self.game, self.held
        yield "look", self._look
        yield "help", lambda: game.help_text
        yield "inventory", lambda: f"You are carrying: a {held}." if held else "You are not carrying anything."
        for receptacle, location in game.location.items():
            if location != self.location:
                yield f"go to {receptacle}", partial(self._go, receptacle)
        for receptacle in self.here:
            yield from self._admissible_at(receptacle)
        if held:
            yield f"examine {held}", partial(self._examine, held)
            if game.type[held] in ("knife", "butterknife"):
                for thing, location in self.lying_at:
                    if location == self.location and self._is("sliceable", thing):
                        yield f"slice {thing} with {held}", partial(self._slice, thing)

    def _admissible_at(self, receptacle: str) -> Iterator[tuple[str, Callable[[], str]]]:
        game, held, shut = self.game, self.held, self._shut(receptacle)
        yield f"examine {receptacle}", partial(self._describe, receptacle)
        if self._is("openable", receptacle):
            yield f"{'open' if shut else 'close'} {receptacle}", partial(self._swing, receptacle)
        for thing in self.contents[receptacle]:
            if not held and not shut and self._is("pickupable", thing):
                yield f"take {thing} from {receptacle}", partial(self._take, thing, receptacle)
            if self._is("toggleable", thing):
                yield f"use {thing}", partial(self._use, thing)
        if held:
            if not shut and (game.type[receptacle], game.type[held]) in game.can_contain:
                yield f"move {held} to {receptacle}", partial(self._move, held, receptacle)
            verb = _TREATMENT_AT.get(game.type[receptacle])
            if verb and self._is(f"{verb}able", held):
                yield f"{verb} {held} with {receptacle}", partial(self._treat, verb, held, receptacle)

    def _won(self) -> bool:
        (kind, wanted, target), type_of = self.game.goal, self.game.type
        if kind == "look":
            nearby = (thing for receptacle in self.here for thing in self.contents[receptacle])
            lit = any(type_of[thing] == target and self._is("istoggled", thing) for thing in nearby)
            return lit and self.held is not None and type_of[self.held] == wanted
        needs = (f"{kind}able", TREATED[kind]) if kind in TREATED else ()
        return any(
            sum(type_of[thing] == wanted and all(self._is(need, thing) for need in needs) for thing in things)
            >= (2 if kind == "two" else 1)
            for receptacle, things in self.contents.items()
            if type_of[receptacle] == target
        )

    def _look(self) -> str:
        if not self.here:
            return "You are in the middle of a room. Looking quickly around you, you see nothing."
        # The official grammar's "objects on the floor" are those taken from one receptacle here and put in another.
        strays = [
            thing
            for thing, receptacle in self.taken_from
            if receptacle in self.here and (thing, self.location) in self.lying_at
        ]
        return f"You are facing the {_listing(self.here)}. Next to it, you see {self._some(strays)}."

    def _describe(self, receptacle: str) -> str:
        if self._shut(receptacle):
            return f"The {receptacle} is closed."
        lead = f"The {receptacle} is open. In it" if self._is("openable", receptacle) else f"On the {receptacle}"
        return f"{lead}, you see {self._some(self.contents[receptacle])}."

    def _examine(self, thing: str) -> str:
        if self._is("isreceptacleobject", thing):
            return f"This is a normal {thing}. In it, you see {self._some(self.game.carried_in.get(thing, ()))}."
        states = [word for word in ("hot", "cool", "clean") if self._is(f"is{word}", thing)]
        sliced = self._is("issliced", thing)
        if states:
            words = "cold" if states == ["cool"] and not sliced else " and ".join(states)
            return f"This is a {words}{' sliced' if sliced else ''} {thing}."
        if self._is("istoggled", thing):
            return f"This {thing} is on."
        return f"This is a sliced {thing}." if sliced else f"There's nothing special about {thing}."

    def _go(self, receptacle: str) -> str:
        self.location = self.game.location[receptacle]
        return f"You arrive at {receptacle}. {self._describe(receptacle)}"

    def _swing(self, receptacle: str) -> str:
        self.traits ^= {("opened", receptacle)}
        if self._shut(receptacle):
            return f"You close the {receptacle}."
        return f"You open the {receptacle}. {self._describe(receptacle)}"

    def _take(self, thing: str, receptacle: str) -> str:
        self.held = thing
        self.contents[receptacle].remove(thing)
        self.lying_at.discard((thing, self.location))
        self.taken_from.add((thing, receptacle))
        return f"You pick up the {thing} from the {receptacle}."

    def _move(self, thing: str, receptacle: str) -> str:
        self.held = None
        self.contents[receptacle].add(thing)
        self.lying_at.add((thing, self.location))
        self.taken_from.discard((thing, receptacle))
        return f"You move the {thing} to the {receptacle}."

    def _treat(self, verb: str, thing: str, receptacle: str) -> str:
        if verb != "clean":
            self.traits -= {("ishot", thing), ("iscool", thing)}
        self.traits.add((TREATED[verb], thing))
        return f"You {verb} the {thing} using the {receptacle}."

    def _use(self, thing: str) -> str:
        self.traits.add(("istoggled", thing))
        return f"You turn on the {thing}."

    def _slice(self, thing: str) -> str:
        self.traits.add(("issliced", thing))
        return f"You sliced the {thing} with the {self.held}."

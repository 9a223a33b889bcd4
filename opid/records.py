"""The records that move through the loop: tasks -> episodes -> groups."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]


def as_tokens(ids: Sequence[int] = ()) -> Tokens:
    return np.asarray(ids, dtype=np.int32)


@dataclass(frozen=True)
class Task:
    id: str
    type: str
    text: str


@dataclass
class Step:
    """What an environment returns from `reset` and `step`."""

    observation: str
    commands: Sequence[str] = ()
    reward: float = 0.0
    score: float = 0.0  # graded progress in 0..1: reported, never trained on
    done: bool = False
    success: bool = False


class Action(NamedTuple):
    text: str
    valid: bool  # the reply was well formed, whatever the environment then made of it


class Skills(NamedTuple):
    """A view of a turn: the text in each of the prompt's three skill slots. `Skills()` is the plain view."""

    bank: str = ""  # known before the episode starts
    episode: str = ""  # hindsight on the whole episode
    step: str = ""  # hindsight on this one turn


class Row(NamedTuple):
    """What the scorer takes: the response is scored, the prompt is context."""

    prompt: Tokens
    response: Tokens


@dataclass
class Analysis:
    """What a skill source says about one episode. The turns in `step_skills` are the critical ones."""

    episode_skill: str
    step_skills: dict[int, str] = field(default_factory=dict)
    summary: str = ""


@dataclass(eq=False)
class Turn:
    observation: str  # what the turn acts on, as shown to the policy
    commands: Sequence[str] = ()
    first_shown: int = 0  # the oldest earlier turn in the prompt, the same in every view
    overflowed: bool = False  # history or observation was cut to fit the prompt limit
    response: Tokens = field(default_factory=as_tokens)  # as sampled, never re-encoded
    sampler_logp: Sequence[float] = ()
    text: str = ""
    action: str = ""
    valid: bool = True
    reward: float = 0.0
    notes: dict[str, Any] = field(default_factory=dict)  # what a method wants saved with the turn
    messages: dict[Skills | str, Tokens] = field(default_factory=dict, repr=False)  # the prompter's cache; not saved


@dataclass(eq=False)
class Episode:
    task: Task
    skills: Skills = field(default_factory=Skills)  # the view that the policy played under
    turns: list[Turn] = field(default_factory=list)
    final_observation: str = ""
    success: bool = False
    score: float = 0.0
    fault: str | None = None  # the environment raised or hung, which says nothing about the policy
    analysis: Analysis | None = None

    @property
    def trainable(self) -> bool:
        return bool(self.turns) and not self.fault

    @property
    def total_reward(self) -> float:
        return sum(turn.reward for turn in self.turns)


@dataclass(eq=False)
class Group:
    """The episodes of one task in one iteration."""

    task: Task
    episodes: list[Episode]
    extra: dict[str, list[Episode]] = field(default_factory=dict)  # further rollouts, by the name of their view


@dataclass
class Move:
    """What a demonstrator does, and the action that it teaches under each view. The two need not agree."""

    action: str
    lessons: dict[Skills, str]

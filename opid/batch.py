"""Episodes laid out for tensor arithmetic: one entry per turn, or per response token, all end to end."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from opid.config import Aggregation
from opid.prompts import Prompter
from opid.records import Episode, Group, Row, Turn
from opid.scorer import token_index


class Rows:
    """Rows in episodes. An episode's rows stay in one minibatch, where they share their prefixes."""

    def __init__(self, episodes: Sequence[Sequence[Row]]) -> None:
        self.rows = [row for episode in episodes for row in episode]
        self.turn_counts = [len(episode) for episode in episodes]
        self.lengths = torch.tensor([len(row.response) for row in self.rows], dtype=torch.long)
        # Under the pre-update weights. NaN until some pass has had to compute it anyway.
        self.old_logp = torch.full((int(self.lengths.sum()),), torch.nan)
        self.from_sampler = torch.zeros(len(self.old_logp), dtype=torch.bool)  # where `old_logp` is the sampler's

    def to_tokens(self, per_turn: Tensor) -> Tensor:
        return per_turn.repeat_interleave(self.lengths)

    def to_turns(self, per_episode: Tensor) -> Tensor:
        return per_episode.repeat_interleave(torch.tensor(self.turn_counts, dtype=torch.long))

    def turn_sums(self, per_token: Tensor) -> Tensor:
        return per_token.new_zeros(len(self.rows)).index_add(0, self.to_tokens(torch.arange(len(self.rows))), per_token)

    def by_turn(self, per_token: Tensor) -> Sequence[Tensor]:
        return per_token.split(self.lengths.tolist())

    def by_episode(self, per_turn: Tensor) -> Sequence[Tensor]:
        return per_turn.split(self.turn_counts)

    def tokens_of(self, turns: Sequence[int]) -> Tensor:
        return token_index(self.lengths, turns)


class Batch(Rows):
    """The trainable episodes of some groups. One that hit an environment fault is left out."""

    def __init__(self, groups: Sequence[Group], prompter: Prompter) -> None:
        kept = [(g, episode) for g, group in enumerate(groups) for episode in group.episodes if episode.trainable]
        self.episodes = [episode for _, episode in kept]
        self.places: list[tuple[Episode, int]] = [(e, index) for e in self.episodes for index in range(len(e.turns))]
        self.turns: list[Turn] = [episode.turns[index] for episode, index in self.places]
        super().__init__(
            [[Row(prompter.prompt(e, i), turn.response) for i, turn in enumerate(e.turns)] for e in self.episodes]
        )
        self.group = self.to_turns(torch.tensor([g for g, _ in kept], dtype=torch.long))  # [turns]
        self.first = torch.tensor([index == 0 for _, index in self.places], dtype=torch.bool)  # [turns]

    @functools.cached_property
    def has_peers(self) -> Tensor:
        """[turns]. An episode that is alone in its group has no baseline."""
        return self.group[self.first].bincount()[self.group] > 1

    @functools.cached_property
    def sampler_logp(self) -> Tensor:
        """[tokens]. NaN where no engine gave one."""
        return torch.tensor([p for turn in self.turns for p in turn.sampler_logp or [torch.nan] * len(turn.response)])

    def note(self, name: str, values: Tensor | Sequence[object], per_token: bool = False) -> None:
        """Save a value with each turn, for whoever reads the episodes later."""
        if isinstance(values, Tensor):
            rounded = values.double().round(decimals=4)
            values = [part.tolist() for part in self.by_turn(rounded)] if per_token else rounded.tolist()
        for turn, value in zip(self.turns, values, strict=True):
            turn.notes[name] = value


class Scored(NamedTuple):
    """One micro-batch under the current weights, per response token."""

    place: Tensor  # where these tokens lie in the batch
    logp: Tensor
    old_logp: Tensor
    entropy: Tensor
    ids_logp: Tensor  # [tokens, k], at the pass's `ids`

    def take(self, per_token: Tensor) -> Tensor:
        """This micro-batch's part of a tensor over the whole batch."""
        return per_token[self.place].to(self.logp)


@dataclass
class Term:
    """One part of a loss. The learner averages it over each minibatch, however that is cut up, and adds it in."""

    name: str
    weight: float
    per_token: Callable[[Scored], Tensor]
    turns: Tensor | None = None  # [turns], bool: average over these alone
    matters: Tensor | None = None  # [turns], bool: elsewhere it is zero and has no gradient, so needs no pass
    uses_old_logp: bool = False
    uses_entropy: bool = False


@dataclass
class Pass:
    """One epoch over a batch, with one optimiser step per minibatch."""

    batch: Rows
    terms: list[Term]
    aggregation: Aggregation = "token_mean"
    ids: Tensor | None = None  # [tokens, k]: further token ids whose log-probabilities the terms need

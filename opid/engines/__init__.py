"""Engines turn prompts into sampled tokens, one request at a time, however they batch inside."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from opid.records import Tokens
from opid.section import Section

if TYPE_CHECKING:
    from opid.chat import Chat
    from opid.scorer import Scorer


@dataclass
class Request:
    prompt: Tokens
    max_tokens: int
    temperature: float
    seed: int
    stop: Sequence[str] = ()


class Completion(NamedTuple):
    tokens: Tokens  # never empty; the end token is included if it was sampled
    logp: list[float]


class Engine:
    Options: type[Section] = Section  # declare your own as a nested class

    capacity = 256  # episodes worth playing at once

    def __init__(self, options: Any, policy: "Scorer", chat: "Chat") -> None:
        self.options, self.policy, self.chat = options, policy, chat

    async def generate(self, request: Request) -> Completion:
        raise NotImplementedError

    def sleep(self) -> None:
        """The weights are about to change: give back memory, and forget all that was computed with them."""

    def wake(self) -> None:
        """Sample from the policy's current weights from now on."""

"""Text to tokens inside a model's chat template. Text stays text: only the template can produce a control token."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
from tokenizers import AddedToken, Tokenizer

from opid.errors import OpidError
from opid.records import Tokens, as_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_FIRST, _REPLY, _SECOND = "@@first@@", "@@reply@@", "@@second@@"
# Most tokenizers never let a token span such a break. `_LINES` finds out, with every kind of neighbour.
_LINE_BREAK = re.compile(r"\n(?<=\S\n)(?=[\w'\[*])")
_LINES = "".join(
    f"{end}\n{start} " for end in ("word", "12", ".", "']", "é") for start in ("It", "3", "_", "'s", "[", "**")
)


def with_roles(texts: Sequence[str]) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


class Chat:
    """The template is rendered once, around markers. After that a prompt is a concatenation of token arrays."""

    ids_per_token = 1

    def __init__(self, tokenizer: "PreTrainedTokenizerFast", end_ids: Iterable[int] = ()) -> None:
        if not tokenizer.chat_template:
            raise OpidError(f"{tokenizer.name_or_path} has no chat template. Use an instruction-tuned model.")
        self.tokenizer = tokenizer
        opening, _, to_assistant = self._render(_FIRST).partition(_FIRST)
        to_user = self._render(_FIRST, _REPLY, _SECOND).partition(_REPLY)[2].partition(_SECOND)[0]
        self.opening, self.to_assistant, self.to_user = (
            as_tokens(tokenizer.encode(text, add_special_tokens=False)) for text in (opening, to_assistant, to_user)
        )
        self.opens_reasoning = "<think>" in to_assistant  # as Qwen3 does with thinking off

        framing = {*self.opening.tolist(), *self.to_assistant.tolist(), *self.to_user.tolist()}
        added = tokenizer.added_tokens_decoder
        self.control_ids = {id for id, token in added.items() if token.special or id in framing}
        self.end_id = next((id for id in self.to_user.tolist() if id in self.control_ids), tokenizer.eos_token_id)
        self.end_ids = {self.end_id, tokenizer.eos_token_id, *end_ids} - {None}

        self._plain = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._plain.add_special_tokens([AddedToken(added[id].content, special=True) for id in self.control_ids])
        self._plain.encode_special_tokens = True
        self._plain.no_truncation()
        self._plain.no_padding()
        # A group's episodes repeat each other.
        self.encode: Callable[[str], Tokens] = functools.lru_cache(maxsize=4096)(self._encode)
        # Messages differ but their lines recur, so each line is tokenised once, where that gives the same ids.
        self._line = functools.lru_cache(maxsize=65536)(lambda line: self._encode(f"{line}\n").tobytes())
        self._last_line = functools.lru_cache(maxsize=4096)(lambda line: self._encode(line).tobytes())
        *lines, last = _LINE_BREAK.split(_LINES)
        if self._words(_LINES) == [word for line in lines for word in self._words(f"{line}\n")] + self._words(last):
            self.encode = self._encode_lines

    def _render(self, *texts: str) -> str:
        settings: dict[str, Any] = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
        try:
            return str(self.tokenizer.apply_chat_template(with_roles(texts), **settings))
        except jinja2.TemplateError as error:
            raise OpidError(f"the chat template of {self.tokenizer.name_or_path} failed: {error}") from None

    def _encode(self, text: str) -> Tokens:
        return as_tokens(self._plain.encode(text, add_special_tokens=False).ids)

    def _words(self, text: str) -> list[str]:
        """The pieces that no token can span."""
        normalizer, splitter = self._plain.normalizer, self._plain.pre_tokenizer
        text = normalizer.normalize_str(text) if normalizer else text
        return [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]

    def _encode_lines(self, text: str) -> Tokens:
        *lines, last = _LINE_BREAK.split(text)
        return np.frombuffer(bytearray().join((*map(self._line, lines), self._last_line(last))), np.int32)

    def decode(self, response: Sequence[int]) -> str:
        return self._plain.decode(self._body(response), skip_special_tokens=False)

    def spell(self, prompt: Tokens) -> str:
        return self._plain.decode(prompt.tolist(), skip_special_tokens=False)

    def reply(self, text: str) -> Tokens:
        """Text as a finished reply, for a player that is not the model."""
        return np.append(self.encode(text), np.int32(self.end_id))

    def _body(self, response: Sequence[int]) -> Sequence[int]:
        return response[:-1] if response and response[-1] in self.end_ids else response

    def as_history(self, response: Tokens) -> Tokens:
        """An earlier reply keeps its sampled ids, so that later prompts extend it, unless it holds a control token."""
        body = self._body(response.tolist())
        return response[: len(body)] if self.control_ids.isdisjoint(body) else self.encode(self.decode(body))

    def prompt(self, messages: Sequence[Tokens]) -> Tokens:
        """Frame alternating user and assistant messages, the last one the user's, ready for a reply."""
        pieces = [self.opening]
        for index, message in enumerate(messages):
            pieces += (message, self.to_user if index % 2 else self.to_assistant)
        return np.concatenate(pieces)


class TextChat(Chat):
    """For a player without a tokenizer of ours, such as an endpoint or a person. Ids are UTF-8 bytes."""

    ids_per_token = 4  # about what English takes, so that limits in tokens keep their meaning

    def __init__(self) -> None:
        self.end_id = 256
        self.end_ids = self.control_ids = {self.end_id}
        self.opening, self.opens_reasoning = as_tokens(), False
        self.to_user = self.to_assistant = as_tokens([self.end_id])
        self.encode = functools.lru_cache(maxsize=0)(lambda text: as_tokens(list(text.encode(errors="replace"))))

    def decode(self, response: Sequence[int]) -> str:
        return bytes(self._body(response)).decode()

    def messages(self, prompt: Tokens) -> list[str]:
        parts = np.split(prompt, (prompt == self.end_id).nonzero()[0] + 1)
        return [self.decode(part.tolist()) for part in parts[:-1]]

    def spell(self, prompt: Tokens) -> str:
        return "\n\n".join(self.messages(prompt)).strip()

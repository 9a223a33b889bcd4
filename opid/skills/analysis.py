"""Reads an analysis out of a model's reply, however the model has wrapped it."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from opid.records import Analysis

_DECODER = json.JSONDecoder(strict=False)  # allows raw newlines in strings
_PLACEHOLDER = re.compile(r"<[^<>]*>|\.\.\.")  # a reply may echo the request's sample before it answers


class Echo(ValueError):
    """The reply is the request's sample, with nothing filled in."""


def without_reasoning(reply: str, opening: str) -> str:
    """Reasoning may hold drafts, and its first tag may have been in the prompt. But a `</think>` that the answer's
    `opening` does not follow is only text."""
    answer = reply.partition("</think>")[2]
    return answer if reply.lstrip().startswith("<think>") or opening in answer else reply


def parse_analysis(reply: str, turn_count: int, max_step_skills: int) -> Analysis:
    """Raises ValueError, in words meant for the model, if the reply holds no analysis."""
    failure = ValueError("it holds no complete JSON object with an episode_skill")
    for fields in json_objects(without_reasoning(reply, "episode_skill")):
        if "episode_skill" not in fields:
            continue
        if _PLACEHOLDER.fullmatch(str(fields["episode_skill"]).strip()):
            failure = Echo("its episode_skill only repeats the sample's placeholder")
            continue
        if not (episode_skill := _text(fields["episode_skill"])):
            raise ValueError("episode_skill must be a string that is not blank")
        steps = fields.get("step_skills")
        step_skills = {
            int(key): _text(skill)
            for key, skill in (steps.items() if isinstance(steps, dict) else ())
            if re.fullmatch(r"[0-9]{1,9}", str(key).strip()) and int(key) < turn_count and _text(skill)
        }
        kept = dict(list(step_skills.items())[:max_step_skills])
        return Analysis(episode_skill, kept, _text(fields.get("episode_summary")))
    raise failure


def _text(value: Any) -> str:
    if not isinstance(value, str) or _PLACEHOLDER.fullmatch(value.strip()):
        return ""
    return value.strip().encode(errors="replace").decode()  # JSON can spell half a surrogate pair, which is not text


def json_objects(reply: str) -> Iterator[dict[Any, Any]]:
    """Every object in the reply: fenced blocks first, and in each, from left to right, nested ones too."""
    for block in [*re.findall(r"```(?:json)?(.*?)```", reply, re.DOTALL | re.IGNORECASE), reply]:
        for text in (block, re.sub(r",\s*([}\]])", r"\1", block)):
            for brace in re.finditer(r'\{(?=\s*")', text):
                with contextlib.suppress(ValueError, RecursionError):
                    yield _DECODER.raw_decode(text, brace.start())[0]
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            with warnings.catch_warnings(action="ignore"):
                literal = ast.literal_eval(block[block.index("{") : block.rindex("}") + 1])
            if isinstance(literal, dict):
                yield literal

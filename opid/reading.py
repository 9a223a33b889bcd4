"""Reads the text, JSON and YAML that people write. An error names the file and the place in it."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from ruamel.yaml import YAML, YAMLError

from opid.errors import OpidError

MAX_BYTES, MAX_VALUES, MAX_PROBLEMS = 50_000_000, 100_000, 10


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise OpidError(f"{path} is over {MAX_BYTES:,} bytes, which is too large")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise OpidError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise OpidError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _read_json(path: Path) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise OpidError(f"{path}: the key {repeated[0]!r} appears twice in one object, so one would be lost")
        return dict(pairs)

    try:
        return json.loads(read_text(path), object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise OpidError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
    except RecursionError:
        raise OpidError(f"{path} is nested too deeply") from None


def read_yaml(content: bytes | str, origin: object) -> Any:
    try:
        parts = [values := YAML(typ="safe", pure=True).load(content)]
    except YAMLError as error:
        # The parser's own message quotes the line, which might hold a key.
        mark = getattr(error, "problem_mark", None)
        problem = str(getattr(error, "problem", None) or "this is not UTF-8 text, or holds a control character")
        problem = problem.partition(" with value")[0]
        raise OpidError(f"{origin}{f', line {mark.line + 1}' if mark else ''}: {problem}") from None
    except RecursionError:
        raise OpidError(f"{origin} is nested too deeply") from None
    except (ValueError, TypeError):  # such as the date 2027-13-45
        raise OpidError(f"{origin} holds a value that YAML cannot read. Put it in quotes.") from None
    for part in parts:  # a few aliases can stand for billions of values, or for themselves
        parts += part.values() if isinstance(part, dict) else part if isinstance(part, list | tuple) else ()
        if len(parts) > MAX_VALUES:
            raise OpidError(f"{origin} holds over {MAX_VALUES:,} values, counting what its aliases stand for")
    return values


class Record(BaseModel):
    """As in the published readers, a missing field is empty and an unknown one is ignored."""

    model_config = ConfigDict(str_strip_whitespace=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_missing(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise ValueError("this should be an object with named fields")
        return {name: value for name, value in values.items() if value is not None}


def explain(error: ValidationError) -> str:
    """The first few problems, each after its place, such as `general_skills[1].title`."""

    def line(problem: Any) -> str:
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"]).lstrip(".")
        return f"{place or 'top level'}: {problem['msg'].removeprefix('Value error, ')}"

    return "; ".join(map(line, error.errors()[:MAX_PROBLEMS]))


def validated[Model: BaseModel](model: type[Model], values: Any, path: Path) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise OpidError(f"{path}, {explain(error)}") from None


def read_record[Model: BaseModel](model: type[Model], path: Path) -> Model:
    return validated(model, _read_json(path), path)

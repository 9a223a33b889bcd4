"""Typed sections of a config, and the value types that they share."""

import difflib
from pathlib import Path
from typing import Annotated, Any, Self, get_args

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from opid.errors import OpidError


class Section(BaseModel):
    """Options with types and defaults. An unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        validate_default=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_is_default(cls, values: Any) -> Any:
        return {} if values is None else values  # a heading whose keys are all commented out

    @classmethod
    def parse(cls, values: dict[str, Any], prefix: str = "") -> Self:
        """Validate, naming each bad key. Values are never echoed, since one may be a secret."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise OpidError("\n".join(cls._explain(problem, prefix) for problem in error.errors())) from None

    @classmethod
    def _explain(cls, problem: Any, prefix: str) -> str:
        path = [str(part) for part in problem["loc"]]
        key = ".".join(filter(None, [prefix, *path]))
        if problem["type"] != "extra_forbidden":
            return f"config key {key}: {problem['msg'].removeprefix('Value error, ')}"
        section: Any = cls
        for part in path[:-1]:
            section = get_args(section)[0] if part.isdigit() else section.model_fields[part].annotation
        return f"unknown config key {key}. {suggest(path[-1], list(getattr(section, 'model_fields', ())))}"


def suggest(word: str, known: list[str]) -> str:
    if close := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(known)}." if known else "This section takes no options."


def _check_schedule(value: Any) -> Any:
    try:
        if not isinstance(value, list | tuple):
            points = [(0.0, float(value))]
        else:
            points = [(float(step), float(level)) for step, level in value]
    except (TypeError, ValueError):
        raise ValueError("give a number, or [iteration, value] points such as [[1, 0.4], [60, 0]]") from None
    steps = [step for step, _ in points]
    if not points or steps != sorted(set(steps)) or not all(0 <= level < np.inf for _, level in points):
        raise ValueError("values must be 0 or more, and a schedule's iterations must increase")
    return value


def _names(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value or []


def _user_path(value: Any) -> Path:
    if value in (None, "") or isinstance(value, list | dict):
        raise ValueError("give a path")
    return Path(str(value)).expanduser().absolute()  # YAML reads a folder named 2027-01-02 as a date


# A constant, or [iteration, value] points joined by straight lines and held level beyond both ends.
Schedule = Annotated[float | list[tuple[int, float]], BeforeValidator(_check_schedule)]
Names = Annotated[list[str], BeforeValidator(_names)]  # a list, or names joined by commas
UserPath = Annotated[Path, BeforeValidator(_user_path)]


def value_at(schedule: Schedule, step: int) -> float:
    if isinstance(schedule, list):
        return float(np.interp(step, [point[0] for point in schedule], [point[1] for point in schedule]))
    return schedule

"""Reads a config: YAML files that extend one another, then `key=value` overrides."""

import re
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, TextIO

from ruamel.yaml import YAML, YAMLError

from opid.config import Config
from opid.errors import OpidError
from opid.section import suggest

BUNDLED = Path(str(files("opid_configs")))
MAX_BYTES = 1_000_000
_PLUG_INS = ("env", "method", "engine", "skills", "base")


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """`source` is a YAML file, a bundled config's name, or a run folder."""
    path = Path(source).expanduser()
    if is_run(path):
        values = _read_chain(path / "config.yaml") | {"out": path}
    else:
        path = _locate(str(source), Path())
        values = _read_chain(path)
    return resolve_config(values, overrides, path.stem)


def resolve_config(values: dict[str, Any], overrides: Sequence[str], label: str) -> Config:
    defaults = {kind: {"name": Config.model_fields[kind].default.name} for kind in ("method", "engine")}
    values = _merge(_merge(defaults, values), read_overrides(overrides))
    if "out" not in values:
        name = str(dict(flatten(values)).get("method.name"))
        values["out"] = f"runs/{label}-{name.rpartition(':')[2]}-seed{values.get('seed', 0)}"
    config = Config.parse(values)
    for kind in ("env", "method", "engine"):
        getattr(config, kind).resolve(kind)
    return config


def read_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    return _nested(dict(map(_override, overrides)))


def is_run(path: Path) -> bool:
    return (path / "run.json").is_file()


def write_config(config: Config, target: Path | TextIO) -> None:
    YAML().dump(config.model_dump(mode="json"), target)


def read_yaml(content: bytes | str, origin: object) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(content)
    except YAMLError as error:
        # The parser's own message quotes the line, which might hold a key.
        mark = getattr(error, "problem_mark", None)
        problem = str(getattr(error, "problem", None) or "this is not UTF-8 text").partition(" with value")[0]
        raise OpidError(f"{origin}{f', line {mark.line + 1}' if mark else ''}: {problem}") from None


def flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _locate(name: str, beside: Path, other_than: Path | None = None) -> Path:
    for folder in (beside, BUNDLED):
        for path in (folder / Path(name).expanduser(), folder / Path(f"{name}.yaml").expanduser()):
            if path.is_file() and path.resolve() != other_than:  # a user's demo.yaml may extend the bundled demo
                return path
    bundled = sorted(path.relative_to(BUNDLED).with_suffix("").as_posix() for path in BUNDLED.rglob("*.yaml"))
    raise OpidError(f"{name} is not a file, a run folder or a bundled config. {suggest(name, bundled)}")


def _read_chain(path: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    if path.resolve() in children:
        raise OpidError(f"{path} extends itself, through {children[-1]}")
    if path.stat().st_size > MAX_BYTES:
        raise OpidError(f"{path} is over {MAX_BYTES:,} bytes, too large for a config")
    values = read_yaml(path.read_bytes(), path)
    if not isinstance(values, dict):
        raise OpidError(f"{path} should hold `key: value` lines")
    parents = values.pop("extends", None) or []
    merged: dict[str, Any] = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        file = _locate(str(parent), path.parent, other_than=path.resolve())
        merged = _merge(merged, _read_chain(file, (*children, path.resolve())))
    return _merge(merged, _nested(values))


def _override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not re.fullmatch(r"\w+(\.\w+)*", key):
        raise OpidError(f"the override {key!r} should be key=value, such as rollout.tasks=4")
    # Plain values stay text until their key's type is known, so that out=007 keeps its zeros.
    return key, read_yaml(value, key) if value.startswith(("[", "{")) or value in ("", "null") else value


def _nested(values: dict[Any, Any], top: bool = True) -> dict[str, Any]:
    """Expand the shorthands `a.b: 1` and `method: grpo`."""
    result: dict[str, Any] = {}
    for dotted, value in values.items():
        key, _, rest = str(dotted).partition(".")
        if rest:
            value = {rest: value}
        elif (key in _PLUG_INS or (top and key == "model")) and isinstance(value, str):
            value = {"name": value}
        result = _merge(result, {key: _nested(value, top=False) if isinstance(value, dict) else value})
    return result


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, new in changes.items():
        old = base.get(key)
        if isinstance(old, dict) and isinstance(new, dict | None):
            new = new or {}
            # Options belong to their plug-in, so choosing another one leaves them behind.
            switched = key in _PLUG_INS and "name" in old and new.get("name", old["name"]) != old["name"]
            merged[key] = new if switched else _merge(old, new)
        else:
            merged[key] = new
    return merged

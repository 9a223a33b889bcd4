"""Reads a config: YAML files that extend one another, their `when` rules, then `key=value` overrides."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, TextIO

from ruamel.yaml import YAML

from opid.config import Config
from opid.errors import OpidError
from opid.plugins import BUILT_IN
from opid.reading import read_yaml
from opid.section import suggest

BUNDLED = Path(str(files("opid_configs")))
MAX_BYTES = 200_000
_PLUG_INS = ("env", "method", "engine", "skills", "base")

Rule = tuple[dict[str, list[str]], dict[str, Any]]  # the names that it applies to, by key, and what it sets
Layer = tuple[dict[str, Any], list[Rule], bool]  # one file's own settings and rules, and whether it is the user's


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """`source` is a YAML file, a bundled config's name, or a run folder."""
    path = Path(source).expanduser()
    layers: list[Layer] = []
    if is_run(path):
        values = _read_chain(path / "config.yaml", layers) | {"out": path}
    else:
        path = _locate(str(source), Path())
        values = _read_chain(path, layers)
    return resolve_config(values, overrides, path.stem, layers)


def typed_keys(source: str | Path, overrides: Sequence[str]) -> list[str]:
    """The keys that the user's own files and overrides set, and not a bundled config or a run folder."""
    layers: list[Layer] = []
    if not is_run(Path(source).expanduser()):
        _read_chain(_locate(str(source), Path()), layers)
    own = [*(settings for settings, _, users in layers if users), read_overrides(overrides, top=True)]
    return [key for settings in own for key, value in flatten(settings) if value is not None]


def saved_config(run: Path) -> Config:
    """A run's config as it was saved. It may be a stranger's, so no plug-in that it names is imported."""
    return Config.parse(read_yaml((run / "config.yaml").read_bytes(), run / "config.yaml"))


def resolve_config(
    values: dict[str, Any], overrides: Sequence[str], label: str, layers: Sequence[Layer] = ()
) -> Config:
    defaults = {kind: {"name": Config.model_fields[kind].default.name} for kind in ("method", "engine")}
    given = read_overrides(overrides, top=True)
    values = _apply_rules(_merge(_merge(defaults, values), given), [*layers, (given, [], True)])
    if "out" not in values:
        name = str(dict(flatten(values)).get("method.name"))
        values["out"] = f"runs/{label}-{name.rpartition(':')[2]}-seed{values.get('seed', 0)}"
    config = Config.parse(values)
    for kind in ("env", "method", "engine"):
        getattr(config, kind).resolve(kind)
    return config


def read_overrides(overrides: Sequence[str], top: bool = False) -> dict[str, Any]:
    """Only at the `top` of a config is `model=NAME` short for `model.name=NAME`."""
    return _nested(dict(map(_override, overrides)), top)


def is_run(path: Path) -> bool:
    return (path / "run.json").is_file()


def write_config(config: Config, target: Path | TextIO) -> None:
    YAML().dump(config.model_dump(mode="json"), target)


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


def _read_chain(path: Path, layers: list[Layer], children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The settings of a file over its parents', without their rules. Each file joins `layers`, parents first."""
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
        merged = _merge(merged, _read_chain(file, layers, (*children, path.resolve())))
    rules = _read_rules(values.pop("when", None) or {}, path)
    spelt = Counter(key for one in flatten(values) if one[1] is not None for key, _ in flatten(_nested(dict([one]))))
    if repeated := [key for key, count in spelt.items() if count > 1]:  # as `a.b: 1` and again under `a:`
        raise OpidError(f"{path}: the key {repeated[0]} is set twice. Remove one.")
    layers.append((_nested(values), rules, not path.resolve().is_relative_to(BUNDLED.resolve())))
    return _merge(merged, _nested(values))


def _read_rules(block: Any, path: Path) -> list[Rule]:
    if not isinstance(block, dict) or not all(isinstance(settings, dict | None) for settings in block.values()):
        raise OpidError(f"{path}: `when` should hold lines such as `method.name=opsd,sdar: {{optim.lr: 1e-5}}`")
    rules = []
    for condition, settings in block.items():
        tests = {}
        for test in re.sub(r"\s*([,=])\s*", r"\1", str(condition)).split():
            if not (found := re.fullmatch(r"(env|method|model|engine)\.name=(.+)", test)):
                raise OpidError(f"{path}: `when` tests env.name, method.name, model.name or engine.name, not {test!r}")
            kind, names = found[1], found[2].split(",")
            for name in names:  # a mistyped name would never match
                if kind in BUILT_IN and ":" not in name and name not in BUILT_IN[kind]:
                    raise OpidError(f"{path}: unknown {kind} {name!r} in `when`. {suggest(name, list(BUILT_IN[kind]))}")
            tests[f"{kind}.name"] = names
        rules.append((tests, _nested(settings or {})))
    return rules


def _apply_rules(values: dict[str, Any], layers: Sequence[Layer]) -> dict[str, Any]:
    """Rules test the final names. One beats its own file and that file's parents, and yields to all that is later."""
    final, changes = dict(flatten(values)), dict[str, Any]()
    for settings, rules, _ in layers:
        changes = _merge(changes, _nested({key: final[key] for key, _ in flatten(settings) if key in final}))
        for tests, chosen in rules:
            if all(final.get(key) in names for key, names in tests.items()):
                changes = _merge(changes, chosen)
    return _merge(values, changes)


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

"""Gathers runs into the page. Each iteration's episodes are a gzipped block, which the page unpacks on demand."""

import base64
import gzip
import math
import sys
from collections.abc import Container, Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from opid.config_file import flatten, is_run
from opid.episodes import load_groups, saved_episodes
from opid.errors import OpidError
from opid.files import write_atomically
from opid.reading import read_yaml
from opid.records import Turn
from opid.report.tokens import Speller
from opid.run_folder import read_json

MEGABYTES = 10.0
SIGNATURE = b'<!doctype html>\n<html lang="en" data-generator="opid report">'


def write_report(
    runs: Sequence[Path], out: Path, iterations: Container[int] | None = None, megabytes: float = MEGABYTES
) -> None:
    """Embeds the episodes of `iterations`, or else of as many as fill `megabytes`, which the runs share."""
    if out.exists() and not (out.is_file() and out.read_bytes().startswith(SIGNATURE)):
        raise OpidError(f"{out} exists and is not a report. Choose another file with --out.")
    blocks: list[bytes] = []
    budget = megabytes * 1e6 / len(runs) if iterations is None else math.inf
    described = [_describe(run, iterations, budget, blocks) for run in runs]
    # With no "<" in it, no text can end the script element or open a comment.
    data = orjson.dumps(described).replace(b"<", rb"\u003c")
    page, style, *scripts = (
        (files("opid.report") / name).read_bytes()
        for name in ("page.html", "page.css", "charts.js", "overview.js", "episodes.js")
    )
    parts = [SIGNATURE, page.replace(b"/* page.css */", style), b'<script id="runs" type="application/json">']
    parts += [data, b"</script><script>", *scripts, b"</script>"]
    parts += [b'<script type="text/plain">%b</script>' % block for block in blocks]  # last, so the curves need not wait
    write_atomically(out, b"\n".join(parts))


def report_after_training(run: Path) -> None:
    """The run is already saved, so no failure here may stop it from ending well."""
    try:
        write_report([run], run / "report.html")
    except Exception as error:
        print(f"opid: the run is saved, but its report is not: {error} (try: opid report {run})", file=sys.stderr)


def _describe(run: Path, iterations: Container[int] | None, budget: float, blocks: list[bytes]) -> dict[str, Any]:
    read_json(run / "run.json")
    config = dict(flatten(read_yaml((run / "config.yaml").read_bytes(), run / "config.yaml")))
    saved = saved_episodes(run)
    # The last, the first, and then ever finer in between (64, 32, 96, 16, ...), so that any head is well spread.
    order = [*list(saved)[-1:], *list(saved)[:1], *sorted(saved, key=lambda step: -(step & -step))]
    speller, episodes = Speller(run, config["model.name"]), []
    for step in dict.fromkeys(order):
        if budget > 0 and (iterations is None or step in iterations):
            rows, block = _pack(saved[step], speller)
            episodes += [row | {"step": step, "block": len(blocks), "place": place} for place, row in enumerate(rows)]
            blocks.append(block)
            budget -= len(block) + len(orjson.dumps(episodes[-len(rows) :]))
    return {
        "path": run.resolve().as_posix(),
        "config": config,
        "metrics": list(_metrics(run)),
        "results": [read_json(path) | {"name": path.stem, "tasks": None} for path in (run / "eval").glob("*.json")],
        "saved": len(saved),
        "episodes": sorted(episodes, key=lambda row: row["step"]),
    }


def _metrics(run: Path) -> Iterator[dict[str, Any]]:
    """The run's own, and those of its stages, such as Retroformer's, under each stage's name."""
    stages = [path for path in sorted(run.glob("*/metrics.jsonl")) if not is_run(path.parent)]
    for path in [*run.glob("metrics.jsonl"), *stages]:
        prefix = f"{path.parent.name}/" if path in stages else ""
        try:
            for row in map(orjson.loads, path.read_bytes().split(b"\n")[:-1]):  # a live run may have half a line more
                yield {name if name == "step" else prefix + name: value for name, value in row.items()}
        except (ValueError, AttributeError) as error:
            raise OpidError(f"cannot read {path}, which should hold one JSON object a line: {error}") from None


def _pack(path: Path, speller: Speller) -> tuple[list[dict[str, Any]], bytes]:
    """One iteration: what the filters need of each episode, and a block with the rest."""
    rows, details = [], []
    for group in load_groups(path):
        for view, episodes in [("", group.episodes), *group.extra.items()]:
            for episode in episodes:
                outcome = "fault" if episode.fault else "success" if episode.success else "failure"
                turns = [_turn(turn, speller) for turn in episode.turns]
                taught = any("gap" in turn for turn in turns)
                rows.append(
                    vars(group.task) | {"view": view, "outcome": outcome, "turns": len(turns), "taught": taught}
                )
                details.append(vars(episode) | {"skills": episode.skills._asdict(), "turns": turns})
    content = orjson.dumps(details, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)
    return rows, base64.b64encode(gzip.compress(content, compresslevel=4, mtime=0))


def _turn(turn: Turn, speller: Speller) -> dict[str, Any]:
    notes = dict(turn.notes)
    shown = {name: vars(turn)[name] for name in ("observation", "commands", "action", "valid", "reward", "overflowed")}
    # Tokens are most of a page, so they are told apart only where there is a gap to colour them by.
    if (gap := np.array(notes.pop("gap", ()), float)).any():
        shown |= {"gap": gap.round(2), "sum": gap.sum(), "logp": np.array(turn.sampler_logp, float).round(2)}
        if pieces := speller.pieces(turn):
            return shown | {"notes": notes, "pieces": pieces, "ended": "".join(pieces) != turn.text}
    return shown | {"notes": notes, "text": turn.text}

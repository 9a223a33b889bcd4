"""Files the best explored skill of each task type, and one general skill, as a bank."""

import re
from pathlib import Path

from opid.files import set_aside, write_atomically
from opid.reading import read_text
from opid.rollout import derive_seed
from opid.skills.analyzer import shorten
from opid.skills.bank import GENERAL, split_front_matter
from opid.spark.runs import Ranked, best_by_type
from opid.spark.writer import Writer


def folder_name(text: str) -> str:
    """One safe part of a path, whatever the text. A name that had to change carries a hash, to keep it apart."""
    safe = re.sub(r"[^\w. -]+", "-", text)[:56].strip("-. ")
    return safe if safe == text and safe not in ("", GENERAL) else f"{safe or 'task'}-{derive_seed(text):014x}"


async def write_library(runs: list[Ranked], library: Path, writer: Writer | None) -> str:
    """A bank of each type's best skill. A file is written again only once there is a newer skill."""
    best = best_by_type(runs)
    newest = max((one.skill.stat().st_mtime for one in runs if one.has_skill), default=0)

    def stale(path: Path) -> bool:
        return not path.exists() or path.stat().st_mtime < newest

    for name, one in best.items():
        if stale(path := library / folder_name(name) / "SKILL.md"):
            _replace(path, one.skill.read_bytes())
    if best and writer and stale(path := library / GENERAL / "SKILL.md"):
        texts = shorten([split_front_matter(read_text(one.skill))[1] for one in best.values()], 60_000)
        skill, calls = await writer.skill("general", "For every task.", 0, skills=dict(zip(best, texts)))
        if not skill:
            return f"none was saved, as {calls[-1]['problem']}"
        _replace(path, skill.encode())
    return ""


def _replace(path: Path, skill: bytes) -> None:
    if path.exists() and path.read_bytes() != skill:  # it may have been edited by hand
        set_aside(path)
    write_atomically(path, skill)

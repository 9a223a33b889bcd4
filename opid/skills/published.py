"""The published skill banks: where they are, how their categories are named, and `opid data skills`."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from opid.data import data_root, download
from opid.errors import OpidError
from opid.files import write_atomically
from opid.section import Section
from opid.skills.bank import Bank, load_bank


class Published(NamedTuple):
    repository: str  # with its commit
    stem: str
    sha256: str  # its first digits

    @property
    def file(self) -> str:
        return f"memory_data/{self.stem}.json"


_SKILLRL, _SKILL05 = "aiming-lab/SkillRL/48c8446", "JasonZhujp/Skill0_5/759e0cb"
BANKS = {
    "skillrl/alfworld": Published(_SKILLRL, "alfworld/claude_style_skills", "e8a953beac1809591fadf0d3"),
    "skillrl/webshop": Published(_SKILLRL, "webshop/claude_style_skills", "79c6c60b6757b6b730e7471b"),
    "skillrl/search": Published(_SKILLRL, "search/claude_style_skills_search", "df42af6cb2e31d80bd56631f"),
    "skill05/alfworld_id": Published(_SKILL05, "alfworld_ood/claude_style_skills_id", "a20aa018736075a3a53cfba3"),
    "skill05/alfworld_ood": Published(_SKILL05, "alfworld_ood/claude_style_skills_ood", "c4d21a5ad7b4ebc17e5f955e"),
    "skill05/webshop_id": Published(_SKILL05, "webshop_ood/claude_style_skills_id", "1f9435a832560c027e062172"),
    "skill05/webshop_ood": Published(_SKILL05, "webshop_ood/claude_style_skills_ood", "a96ee55068cf2c40405d67c9"),
}

# The category that the published banks file a task type under, where its name does not say.
CATEGORIES = {
    "pick_two_obj_and_place": "pick_and_place",
    "nq": "direct_retrieval",
    "triviaqa": "direct_retrieval",
    "popqa": "entity_attribute_lookup",
} | dict.fromkeys(("hotpotqa", "2wikimultihopqa", "musique", "bamboogle"), "multi_hop_reasoning")


def household_category(task: str) -> str:
    """SkillRL's keyword rule for its ALFWorld bank, which lists no keywords itself."""
    task = task.lower()
    if "look at" in task and "under" in task:
        return "look_at_obj_in_light"
    words = {"clean": "clean", "heat": "heat", "cool": "cool", "examine": "examine", "find": "examine"}
    return next((category for word, category in words.items() if word in task), "pick_and_place")


def find_bank(name: str) -> Bank:
    """A bank by its path, or a published one by its name."""
    if name not in BANKS:
        return load_bank(Path(name).expanduser())
    if not (path := _installed(name)).is_file():
        raise OpidError(f"the published bank {name} is not in {path.parent}. Run `opid data skills`.")
    return load_bank(path)


def _installed(name: str) -> Path:
    return data_root() / "skills" / f"{name}.json"


class PublishedBanks:
    class Options(Section):
        mirror: str = "https://raw.githubusercontent.com"
        """A server that has the files under OWNER/REPOSITORY/COMMIT/PATH."""

    @classmethod
    def install(cls, source: Path | None, options: Options) -> Path:
        """`source` is a checkout of either repository, or a copy of the folder that this command writes."""
        if source:
            places = {name: (source / f"{name}.json", source / bank.file) for name, bank in BANKS.items()}
            files = {name: path for name, paths in places.items() for path in paths if path.is_file()}
            if not files:
                name, bank = next(iter(BANKS.items()))
                raise OpidError(f"{source} holds no published bank, such as {bank.file} or {name}.json")
        else:
            files = {name: _fetch(name, options.mirror) for name in BANKS}
        for path in files.values():
            load_bank(path)
        for name, path in files.items():
            write_atomically(_installed(name), path.read_bytes())
        return data_root() / "skills"


def _fetch(name: str, mirror: str) -> Path:
    bank = BANKS[name]
    url = f"{mirror.rstrip('/')}/{bank.repository}/{bank.file}"
    path = download(url, f"skills/{name}.json")
    if not hashlib.sha256(path.read_bytes()).hexdigest().startswith(bank.sha256):
        path.unlink()
        raise OpidError(f"{url} is not the published file: its checksum differs. Try again, or use --from.")
    return path

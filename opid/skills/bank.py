"""A skill bank, read from SkillRL's JSON, a Markdown folder with `skill_mapping.json`, or a folder of `SKILL.md`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import AliasChoices, Field, model_validator

from opid.config_file import is_run
from opid.errors import OpidError
from opid.reading import Record, read_record, read_text, read_yaml, validated
from opid.section import Names

GENERAL = "general_skills"
INDEX = "skill_mapping.json"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*(\n.*?)??\n---[ \t]*(?:\n|\Z)", re.DOTALL)


class Skill(NamedTuple):
    id: str
    text: str  # as a prompt shows it
    key: str = ""  # what embedding retrieval compares with the task


@dataclass(frozen=True)
class Bank:
    path: Path
    general: Sequence[Skill]
    specific: dict[str, list[Skill]]  # by category
    mistakes: Sequence[Skill] = ()
    routes: dict[str, str] = field(default_factory=dict)  # task type -> category
    keywords: dict[str, list[str]] = field(default_factory=dict)  # task type or category -> words
    documents: bool = False  # each skill is a whole Markdown file

    def render(self, specific: Sequence[Skill], general: Sequence[Skill] = (), mistakes: Sequence[Skill] = ()) -> str:
        if self.documents:
            return "\n\n".join(skill.text for skill in (*general, *specific))
        parts = {"For this kind of task": specific, "In general": general, "Mistakes to avoid": mistakes}
        return "\n\n".join(_listed(heading, skills) for heading, skills in parts.items() if skills)


def _listed(heading: str, skills: Sequence[Skill]) -> str:
    return skills[0].text if len(skills) == 1 else "\n".join([f"{heading}:", *(f"- {skill.text}" for skill in skills)])


def load_bank(path: Path) -> Bank:
    if is_run(path):  # SPARK's, whose other folders hold skills too
        path = path / "library"
    if path.name == INDEX or (path / INDEX).is_file():
        bank = _indexed_bank(path if path.name == INDEX else path / INDEX)
    elif path.is_dir():
        bank = _skill_folder(path, sorted(path.rglob("SKILL.md")))
    elif path.suffix.lower() == ".md":
        bank = _skill_folder(path.parent, [path])
    else:
        bank = _json_bank(path)
    if not (bank.general or bank.mistakes or any(bank.specific.values())):
        raise OpidError(
            f"{path} holds no skills. A bank is a JSON file with {GENERAL} or task_specific_skills, "
            f"a folder with {INDEX}, or a folder of NAME/SKILL.md files."
        )
    for name, category in bank.routes.items():
        if category not in bank.specific and category != GENERAL:
            raise OpidError(f"{bank.path}, task_to_skill.{name}: the bank has no skills named {category!r}")
    for name in bank.keywords:
        if name not in bank.routes and name not in bank.specific:
            raise OpidError(f"{bank.path}, task_keywords.{name}: this is neither in task_to_skill nor a category")
    return bank


class _Entry(Record):
    skill_id: str = ""
    title: str = ""
    principle: str = ""
    when_to_apply: str = ""

    @model_validator(mode="after")
    def _has_text(self) -> Self:
        if not (self.title or self.principle):
            raise ValueError("a skill needs a title or a principle")
        return self

    def skill(self, with_occasion: bool) -> Skill:
        text = _join(": ", self.title, self.principle)
        occasion = f"When: {self.when_to_apply}" if with_occasion and self.when_to_apply else ""
        key = _join(". ", self.title, self.principle, self.when_to_apply)
        return Skill(self.skill_id, _join(" ", text, occasion), key)


class _Mistake(Record):
    mistake_id: str = ""
    description: str = ""
    how_to_avoid: str = ""

    @model_validator(mode="after")
    def _has_text(self) -> Self:
        if not (self.description or self.how_to_avoid):
            raise ValueError("a mistake needs a description or how_to_avoid")
        return self

    def skill(self) -> Skill:
        mistake = self.description and f"Mistake: {self.description}"
        return Skill(self.mistake_id, _join(" Instead: ", mistake, self.how_to_avoid))


class _Routing(Record):
    task_to_skill: dict[str, str] = {}
    task_keywords: dict[str, Names] = {}


class _JsonBank(_Routing):
    general_skills: list[_Entry] = []
    specific: dict[str, list[_Entry]] = Field(
        {}, validation_alias=AliasChoices("task_specific_skills", "query_type_skills")
    )
    common_mistakes: list[_Mistake] = []


class _Index(_Routing):
    skill_files: dict[str, str]


class _FrontMatter(Record):
    name: str = ""
    description: str = ""
    keywords: Names = []


def _json_bank(path: Path) -> Bank:
    file = read_record(_JsonBank, path)
    general = [entry.skill(with_occasion=False) for entry in file.general_skills]
    specific = {name: [entry.skill(with_occasion=True) for entry in entries] for name, entries in file.specific.items()}
    mistakes = [entry.skill() for entry in file.common_mistakes]
    return Bank(path, general, specific, mistakes, file.task_to_skill, file.task_keywords)


def _indexed_bank(path: Path) -> Bank:
    index, skills = read_record(_Index, path), {}
    for name, file in index.skill_files.items():
        if Path(file).is_absolute() or ".." in Path(file).parts or not (path.parent / file).is_file():
            raise OpidError(f"{path}, skill_files.{name}: {file} is not a file inside the bank's folder")
        if not (text := read_text(path.parent / file).strip()):
            raise OpidError(f"{path}, skill_files.{name}: {file} is empty")
        skills[name] = [Skill(name, text, text)]
    return Bank(path, skills.pop(GENERAL, []), skills, (), index.task_to_skill, index.task_keywords, documents=True)


def _skill_folder(root: Path, files: Iterable[Path]) -> Bank:
    """A file's category is the first folder on its path. One in `general_skills/`, or at the top, is general."""
    skills: dict[str, list[Skill]] = {}
    keywords: dict[str, list[str]] = {}
    for path in files:
        front, body = split_front_matter(read_text(path))
        category = (*path.relative_to(root).parent.parts, GENERAL)[0]
        head = validated(_FrontMatter, read_yaml(front, path) or {}, path)
        if not body:
            raise OpidError(f"{path} holds no text below its front matter")
        key = _join(". ", head.name, head.description) if head.description else body
        skills.setdefault(category, []).append(Skill(head.name or path.parent.name, body, key))
        if head.keywords and category != GENERAL:
            keywords.setdefault(category, []).extend(head.keywords)
    return Bank(root, skills.pop(GENERAL, []), skills, keywords=keywords, documents=True)


def split_front_matter(text: str) -> tuple[str, str]:
    """The YAML between the opening dashes, if any, and the text below it."""
    found = _FRONT_MATTER.match(text)
    return (found[1] or "", text[found.end() :].strip()) if found else ("", text.strip())


def _join(separator: str, *parts: str) -> str:
    return separator.join(filter(None, parts))

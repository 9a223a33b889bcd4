"""The `bank` skill source: picks a task's skills from a bank, by its type, by keywords or by embeddings."""

import functools
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt, field_validator

from opid.config import Config
from opid.errors import OpidError
from opid.records import Analysis, Episode, Skills, Task
from opid.schedule import split_tasks
from opid.section import Section, suggest
from opid.skills import published
from opid.skills.bank import Bank, Skill
from opid.skills.source import SkillSource
from opid.suite import Suite

if TYPE_CHECKING:
    from opid.encoder import Encoder


def mentions(text: str, phrase: str, whole_words: bool) -> bool:
    """Underscores part words too, so that `pick_heat_then_place` mentions `heat`."""
    edges = (r"(?<![^\W_])", r"(?![^\W_])") if whole_words else ("", "")
    return bool(phrase) and bool(re.search(re.escape(phrase).join(edges), text, re.IGNORECASE))


@functools.cache
def _encoder(name: str, pooling: Literal["mean", "last"], device: str) -> "Encoder":
    from opid.encoder import Encoder

    return Encoder(name, pooling, 512, device)


class BankSource(SkillSource):
    class Options(Section):
        path: str | None = None
        """A bank's file or folder, or a published one such as `skillrl/alfworld`. By default, the environment's own."""
        ood_path: str | None = None
        """The bank for evaluating `rollout.held_out_types`. By default, the categories of `path` that are theirs."""
        retrieval: Literal["type", "keywords", "embedding", "all"] = "type"
        """How a task's specific skills are picked: by its type, by words in its text, by meaning, or all of them."""
        categories: dict[str, str] = {}
        """The bank's category for a task type, where the names do not say."""
        whole_words: bool = True
        """False is the released rule, where "hat" fires on "that" and a category that is hit twice appears twice."""
        uncovered: Literal["refuse", "general"] = "refuse"
        """What happens if a task has no specific skill: stop before training, or warn and give the general ones."""
        max_general: NonNegativeInt | None = None
        """Show only this many general skills. As in SkillRL, those whose id starts with `dyn_` come first and stay."""
        top_k: PositiveInt = 3
        """How many skills embedding retrieval picks, across all categories."""
        encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
        """For embedding retrieval: a Hugging Face id or a folder."""
        pooling: Literal["mean", "last"] = "mean"
        """The encoder's pooling. Qwen3-Embedding needs `last`."""
        encoder_device: str = "cpu"
        """Where the encoder runs."""

        @field_validator("path", "ood_path")
        @classmethod
        def _absolute(cls, path: str | None) -> str | None:
            return str(Path(path).expanduser().absolute()) if path and path not in published.BANKS else path

    options: Options
    hindsight = False

    def __init__(self, options: Options, config: Config, suite: Suite) -> None:
        super().__init__(options, config, suite)
        if not (path := options.path or suite.bank):
            raise OpidError(f"{config.env.name} has no skill bank of its own. Set method.skills.path to one.")
        self.held_out = set(config.rollout.held_out_types)
        if options.ood_path and not self.held_out:
            raise OpidError("method.skills.ood_path serves the task types in rollout.held_out_types, which is empty.")
        self.bank = self.ood_bank = published.find_bank(str(path))
        if options.ood_path:
            self.ood_bank = published.find_bank(options.ood_path)
        known = list(self.bank.specific | self.ood_bank.specific)
        for name, category in options.categories.items():
            if category not in known:
                raise OpidError(f"method.skills.categories.{name}: no category {category}. {suggest(category, known)}")
        if self.held_out:
            self._separate()
        self._reported: set[str] = set()
        self._embed = functools.cache(self._encode)
        self._texts = functools.lru_cache(maxsize=4096)(self._text)  # every turn of a group asks for the same one

    def _separate(self) -> None:
        """Take out of training's bank the categories that only held-out types use, whatever the retrieval."""
        bank = self.bank
        trained = {self.category(bank, name) for name in {task.type for task in self._training_tasks()}}
        theirs = {self.category(bank, name) for name in self.held_out}
        if self.options.ood_path:
            theirs |= set(self.ood_bank.specific)
        else:
            self.ood_bank = replace(bank, specific={name: s for name, s in bank.specific.items() if name in theirs})
        self.bank = replace(
            bank, specific={name: s for name, s in bank.specific.items() if name not in theirs - trained}
        )

    def _training_tasks(self) -> list[Task]:
        return [task for task in split_tasks(self.suite, self.config.rollout.split) if task.type not in self.held_out]

    async def check(self) -> None:
        if self.options.retrieval == "embedding" and any(self.bank.specific.values()):
            self._embed(self._keys(self.bank))  # every task gets the nearest skills, so only the encoder can fail
            return
        tasks = self._training_tasks()
        by_text = self.options.retrieval == "keywords"
        covered = functools.cache(lambda name, text: bool(self.specific(self.bank, Task("", name, text))))
        if missed := [task for task in tasks if not covered(task.type, task.text if by_text else "")]:
            self._report(self.bank, missed)

    def _report(self, bank: Bank, missed: list[Task]) -> None:
        if not (types := {task.type for task in missed} - self._reported):
            return
        problem = (
            f"by {self.options.retrieval} retrieval, {bank.path} has no specific skill for tasks of the type "
            f"{', '.join(sorted(types))}, such as {missed[0].id}."
        )
        if self.options.uncovered == "refuse":
            raise OpidError(
                f"{problem} Its categories are: {', '.join(bank.specific) or 'none'}.\nAdd skills, map the type in "
                "method.skills.categories, change method.skills.retrieval, or set method.skills.uncovered=general."
            )
        self._reported |= types
        print(f"opid: {problem} Such tasks get the general skills alone.", file=sys.stderr)

    def text(self, task: Task, general: bool = True, evaluating: bool = False) -> str:
        """The task's specific skills and, with `general`, the general ones and the common mistakes."""
        if task.type in self.held_out and not evaluating:
            raise OpidError(f"training was given {task.id}, but rollout.held_out_types holds out its type {task.type}.")
        return self._texts(task, general)

    def _text(self, task: Task, general: bool) -> str:
        bank = self.ood_bank if task.type in self.held_out else self.bank
        if not (specific := self.specific(bank, task)):
            self._report(bank, [task])
        return bank.render(specific, self.general(bank), bank.mistakes) if general else bank.render(specific)

    def general(self, bank: Bank) -> Sequence[Skill]:
        if self.options.max_general is None:
            return bank.general
        added = [skill for skill in bank.general if skill.id.startswith("dyn_")]
        others = [skill for skill in bank.general if skill not in added]
        return added + others[: max(0, self.options.max_general - len(added))]

    def specific(self, bank: Bank, task: Task) -> list[Skill]:
        match self.options.retrieval:
            case "type":
                categories = [self.category(bank, task.type)]
            case "keywords":
                categories = self._by_keywords(bank, task)
            case "all" | "embedding":
                categories = list(bank.specific)
        skills = [skill for category in categories for skill in bank.specific.get(category, ())]
        if self.options.retrieval != "embedding" or not skills:
            return skills
        cosines = self._embed(self._keys(bank)) @ self._encode((task.text,))[0]
        return [skills[place] for place in np.argsort(-cosines, kind="stable")[: self.options.top_k]]

    def category(self, bank: Bank, task_type: str) -> str:
        """The user's choice, the bank's, the first name that the type mentions, or the published banks' habit."""
        names = bank.routes | {name: name for name in bank.specific if name not in bank.routes}
        if exact := self.options.categories.get(task_type) or names.get(task_type):
            return exact
        mentioned = (name for name in bank.routes or names if mentions(task_type, name, self.options.whole_words))
        return names.get(next(mentioned, published.CATEGORIES.get(task_type, "")), "")

    def _by_keywords(self, bank: Bank, task: Task) -> list[str]:
        if not bank.keywords:  # SkillRL's rules: one for ALFWorld, and for WebShop the one that gives a task its type
            household = {"pick_and_place", "clean"} & set(bank.specific)
            return [published.household_category(task.text) if household else self.category(bank, task.type)]
        whole = self.options.whole_words
        hits = [name for name, words in bank.keywords.items() if any(mentions(task.text, w, whole) for w in words)]
        categories = [bank.routes.get(name, name) for name in hits]
        return list(dict.fromkeys(categories)) if whole else categories

    def _keys(self, bank: Bank) -> tuple[str, ...]:
        return tuple(skill.key for skills in bank.specific.values() for skill in skills)

    def _encode(self, texts: tuple[str, ...]) -> np.ndarray:
        return _encoder(self.options.encoder, self.options.pooling, self.options.encoder_device).encode(texts)

    def recall(self, episode: Episode) -> Analysis:
        return Analysis(self.text(episode.task))

    def view(self, episode: Episode, episode_skill: str, step_skill: str) -> Skills | None:
        return Skills(bank=episode_skill) if episode_skill else None

"""Questions: the forms that they come in, and the base of the suites that ask them."""

import contextlib
import functools
import random
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt

from opid import OpidError, Section, Suite, Task
from opid.files import staged

from ..store import Store
from .rows import Row


def name_words(path: Path) -> list[str]:
    return re.findall("[a-z0-9]+", path.name.lower())


def read_question(where: str, row: Row) -> Row:
    """`question` and `answers`, from a row of FlashRAG, Search-R1, verl-agent or HotpotQA."""
    question = _first(row, "env_kwargs.question", "question")
    if not isinstance(question, str) or not question.strip():
        raise OpidError(f"{where}: the row needs text in `question`")
    keys = ("golden_answers", "reward_model.ground_truth.target", "answers", "answer")
    found = _first(row, "env_kwargs.ground_truth.target", *keys)
    answers = found if isinstance(found, list) else [found]
    if not all(type(answer) in (str, int, float) for answer in answers) or not "".join(map(str, answers)).strip():
        raise OpidError(f"{where}: the row needs an answer, or a list of answers, in `golden_answers` or `answer`")
    return {"question": question.strip(), "answers": [str(answer) for answer in answers]}


def _first(row: Row, *keys: str) -> Any:
    for key in keys:
        value: Any = row
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if value is not None:
            return value
    return None


def save_tables(folder: Path, tables: Mapping[str, Iterable[Row]]) -> None:
    """Replace these tables and keep the others. A broken row in any of them leaves all as they were."""
    with contextlib.ExitStack() as stack:
        for name, rows in tables.items():
            if not (count := Store.write(rows, stack.enter_context(staged(folder / name)))):
                raise OpidError(f"the files for `{name}` hold no rows.")
            print(f"{name}: {count:,} rows")


class QuestionOptions(Section):
    holdout: NonNegativeInt = 0
    """Move this many training questions, the same ones in every run, to a `dev` split for tuning."""


class QuestionSuite(Suite):
    """Each table in `folder` holds rows with a `type`, a `question` and `answers`. An id is TABLE/ROW."""

    splits: tuple[str, ...] = ("train", "dev", "test")
    advice = "Import a file with `train` or `test` in its name. `dev` takes env.holdout questions from `train`."

    def __init__(self, options: QuestionOptions, folder: Path, command: str) -> None:
        super().__init__(options)
        self.tables = {split: Store(folder / split) for split in self.splits if (folder / split).is_dir()}
        if not self.tables:
            raise OpidError(
                f"there are no questions in {folder}. Run `{command}`, or add `--from PATH` to import some."
            )
        self.listed = functools.cache(self._list)

    def check_split(self, split: str) -> None:
        if not self.tasks(split):
            raise OpidError(f"{type(self).__name__} has no questions in its split {split!r}. {self.advice}")

    def tasks(self, split: str) -> list[Task]:
        super().check_split(split)
        if split not in ("train", "dev"):
            return list(self.listed(split))
        held_out, rest = set_aside(self.listed("train"), self.options.holdout)
        return held_out if split == "dev" else rest

    def _list(self, table: str) -> list[Task]:
        rows = enumerate(self.tables.get(table, ()))
        return [Task(f"{table}/{number:06}", row["type"], row["question"]) for number, row in rows]

    def row(self, task: Task) -> Row:
        table, _, number = task.id.partition("/")
        return self.tables[table][int(number)]


def set_aside(tasks: list[Task], count: int) -> tuple[list[Task], list[Task]]:
    """`count` tasks, the same ones every time, and the rest."""
    chosen = set(random.Random(0).sample(tasks, min(count, len(tasks))))
    return [task for task in tasks if task in chosen], [task for task in tasks if task not in chosen]

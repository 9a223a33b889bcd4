"""The HotpotQA suite. The paragraphs that come with the questions stand in for live Wikipedia."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from opid import Action, OpidError, Task
from opid.data import data_root, download
from opid.suite import ReplyStyle

from ..search.questions import QuestionOptions, QuestionSuite, name_words, read_question, save_tables, set_aside
from ..search.rows import Row, read_rows, tables
from .env import ACTION, HotpotEnv, Wiki

URL = "http://curtis.ml.cmu.edu/datasets/hotpot"
FILES = ("hotpot_train_v1.1.json", "hotpot_dev_distractor_v1.json")
PAGES = TypeAdapter(list[tuple[str, list[str]]])


class HotpotQA(QuestionSuite):
    class Options(QuestionOptions):
        pages: Literal["own", "pooled"] = "own"
        """What can be searched: the question's own ten pages, or the pages of every question in its file."""
        reward: Literal["f1", "em"] = "f1"
        """`f1` is Retroformer's return, and `em` is ReAct's. Success is an exact match either way."""
        borrow: NonNegativeInt = 0
        """For demos: if no training file is imported, move this many test questions, always the same, to `train`."""

    instructions = (
        "You answer a question by reading Wikipedia pages, with one command per turn.\n"
        "Search[title] opens the page with that title and shows its start, or else lists similar titles.\n"
        "Lookup[keyword] shows the next sentence of the open page that holds the keyword.\n"
        "Finish[answer] ends the task. Give a few words, or yes or no."
    )
    advice = f"{QuestionSuite.advice} With no training file, set env.borrow."
    max_turns = 6
    bank = Path(__file__).with_name("skills.json")
    blocking = False

    def __init__(self, options: Options) -> None:
        super().__init__(options, data_root() / "hotpotqa", "opid data hotpotqa")
        self._pooled = functools.cache(lambda name: Wiki(page for row in self.tables[name] for page in row["pages"]))

    def _list(self, table: str) -> list[Task]:
        if "train" in self.tables:
            return super()._list(table)
        borrowed, tested = set_aside(super()._list("test"), self.options.borrow)
        return tested if table == "test" else borrowed

    def open(self, task: Task) -> HotpotEnv:
        row = self.row(task)
        wiki = Wiki(row["pages"]) if self.options.pages == "own" else self._pooled(task.id.partition("/")[0])
        return HotpotEnv(row["answers"], wiki, self.options.reward == "f1")

    def parse(self, reply: str, style: ReplyStyle) -> Action:
        """A command outside the requested form, such as ReAct's `Action 1: Search[x]`, runs but is malformed."""
        action = super().parse(reply, style)
        tagged = style == "bare" or "</action>" in reply.lower()
        if tagged and ACTION.fullmatch(action.text):
            return action
        found = ACTION.search(action.text if tagged else reply.rpartition("</think>")[2])
        return Action(found[0] if found else action.text, False)

    @classmethod
    def install(cls, source: Path | None, options: Options) -> Path:
        folder, found = data_root() / "hotpotqa", defaultdict(list)
        with tables([source] if source else [download(f"{URL}/{name}", name) for name in FILES]) as files:
            for path in files:
                # The other files of a folder are passed over. So is the fullwiki setting, which lacks the gold pages.
                words = name_words(path)
                if len(files) == 1 or ("fullwiki" not in [*words, path.parent.name] and _has_pages(path)):
                    found["train" if "train" in words else "test"].append(path)
            if not found:
                raise OpidError(f"{source} holds no HotpotQA file, whose rows have `question`, `answer` and `context`.")
            save_tables(folder, {split: _rows(paths) for split, paths in found.items()})
        if not (folder / "train").exists():
            print(f"There is no training file. Import {FILES[0]}, or set env.borrow to train on some of these.")
        return folder


def _has_pages(path: Path) -> bool:
    try:
        return "context" in next(read_rows(path), ("", {}))[1]
    except OpidError:
        if path.suffix == ".json" and "hotpot" not in path.name.lower():  # some other JSON document
            return False
        raise


def _rows(paths: list[Path]) -> Iterator[Row]:
    for path in paths:
        print(f"reading {path.name}")
        for where, row in read_rows(path):
            context = row.get("context")
            if isinstance(context, dict):  # the Hugging Face copy keeps two columns
                context = list(zip(context.get("title") or (), context.get("sentences") or ())) or None
            try:
                pages = PAGES.validate_python(context)
            except ValidationError:
                raise OpidError(f"{where}: `context` must be a list of [title, list of sentences] pairs") from None
            yield read_question(where, row) | {"type": str(row.get("type") or "hotpotqa"), "pages": pages}

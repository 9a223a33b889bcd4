"""The search suite: search a few times, then answer. An exact match earns 1."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from opid import Action, Step, Task
from opid.suite import ReplyStyle

from .install import install
from .options import SearchOptions
from .questions import QuestionSuite
from .retriever import Hit, Retriever, open_retriever
from .scoring import exact_match, f1

TAGS = ("search", "answer")


def find_action(reply: str) -> tuple[str, str]:
    """The tag and its text, or two empty strings. A search wins over an earlier answer."""
    for tag in TAGS:
        if (end := reply.find(f"</{tag}>")) >= 0:
            reply = reply[:end] + f"</{tag}>"
            break
    for tag in TAGS:
        if found := re.search(f"<{tag}>(.*?)</{tag}>", reply, re.DOTALL | re.IGNORECASE):
            return tag, found[1].strip()
    return "", ""


def show_hits(hits: Sequence[Hit], as_json: bool) -> str:
    text = "".join(f"Doc {rank}: {hit.document['contents'].strip()}\n" for rank, hit in enumerate(hits, 1))
    text = text or "No passage matches this query."
    return f"<information>{json.dumps({'result': text}) if as_json else text}</information>"


class SearchEnv:
    def __init__(self, answers: Sequence[str], retriever: Retriever, options: SearchOptions) -> None:
        self.answers, self.retriever, self.options = answers, retriever, options
        self.reset()

    def reset(self) -> Step:
        self.turns = 0
        self.ended: Step | None = None
        return Step("You have not searched yet.")

    def step(self, action: str) -> Step:
        if self.ended:
            return self.ended
        self.turns += 1
        (tag, text), paper = find_action(action), self.options.results == "paper"
        if tag == "answer" or self.turns > self.options.searches:
            success = tag == "answer" and exact_match(text, self.answers)
            score = f1(text, self.answers) if tag == "answer" else 0.0
            self.ended = Step("", score=score, done=True, success=success)  # stepping on never pays again
            return Step("", reward=float(success), score=score, done=True, success=success)
        if tag == "search":
            return Step(show_hits(self.retriever.search([text], self.options.top_k)[0], paper))
        return Step("" if paper else "That reply held neither <search></search> nor <answer></answer>.")


class Search(QuestionSuite):
    Options = SearchOptions

    splits = ("train", "dev", "test", "extra")
    bank = Path(__file__).with_name("skills.json")

    def __init__(self, options: SearchOptions) -> None:
        super().__init__(options, options.folder, options.install_command)
        self.retriever = open_retriever(options)
        self.max_turns = options.searches + 1
        self.instructions = (
            f"You answer a question in at most {self.max_turns} turns, with the help of a Wikipedia search engine. "
            "Your queries go in <search></search>, and the passages found come back in <information></information>."
        )

    def open(self, task: Task) -> SearchEnv:
        return SearchEnv(self.row(task)["answers"], self.retriever, self.options)

    def reply_format(self, style: ReplyStyle) -> str:
        opening = "Think it through inside <think></think>, then do" if style == "reasoned" else "Do"
        return (
            f"{opening} exactly one of two things. If you lack a fact, write <search>your query</search>. If you know "
            "enough, give the short answer with no explanation, such as <answer>Lisbon</answer>."
        )

    def parse(self, reply: str, style: ReplyStyle) -> Action:
        tag, text = find_action(reply)
        alone = len(re.findall("<search>|<answer>", reply, re.IGNORECASE)) == 1
        return Action(f"<{tag}>{text}</{tag}>", alone) if tag else Action("", False)

    def write_reply(self, action: str, style: ReplyStyle) -> str:
        return action

    @classmethod
    def install(cls, source: Path | None, options: SearchOptions) -> Path:
        return install(source, options)

    def close(self) -> None:
        self.retriever.close()

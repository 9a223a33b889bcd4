"""One episode: open pages by title, step through their sentences, and finish with an answer."""

import functools
import re
from collections.abc import Iterable, Sequence

from opid import Step

from ..bm25 import BM25
from ..search.scoring import exact_match, f1

ACTION = re.compile(r"(search|lookup|finish)\s*\[(.*)\]", re.IGNORECASE)
NO_PAGE = "No page is open yet. Open one with Search[title]."
OPENING = 5  # sentences
SIMILAR = 5  # titles


def fold(text: str) -> str:
    return " ".join(text.casefold().split())  # Wikipedia has no-break spaces, which a model would not type


class Wiki:
    def __init__(self, pages: Iterable[tuple[str, Sequence[str]]]) -> None:
        self.pages = dict(pages)
        self.titles = list(self.pages)
        self.folded = {fold(title): title for title in reversed(self.titles)}

    def page(self, title: str) -> Sequence[str] | None:
        """Case decides only between titles that differ in nothing else."""
        return self.pages.get(title if title in self.pages else self.folded.get(fold(title), title))

    def similar(self, query: str) -> list[str]:
        return [self.titles[number] for number, _ in self._index.search(query, SIMILAR)]

    @functools.cached_property
    def _index(self) -> BM25:
        return BM25.of(self.titles)


class HotpotEnv:
    def __init__(self, answers: Sequence[str], wiki: Wiki, pays_f1: bool) -> None:
        self.answers, self.wiki, self.pays_f1 = answers, wiki, pays_f1
        self.reset()

    def reset(self) -> Step:
        self.page: Sequence[str] | None = None
        self.keyword, self.cursor = "", 0
        self.ended: Step | None = None
        return Step(NO_PAGE)

    def step(self, action: str) -> Step:
        if self.ended:
            return self.ended
        if not (found := ACTION.fullmatch(action.strip())):
            return Step("That is not a command. Use Search[title], Lookup[keyword] or Finish[answer].")
        verb, text = found[1].lower(), found[2].strip()
        if verb != "finish":
            return Step(self.search(text) if verb == "search" else self.lookup(fold(text)))
        success, score = exact_match(text, self.answers), f1(text, self.answers)
        verdict = f"That answer is {'right' if success else 'wrong'}."
        self.ended = Step(verdict, score=score, done=True, success=success)  # stepping on never pays again
        return Step(verdict, reward=score if self.pays_f1 else float(success), score=score, done=True, success=success)

    def search(self, title: str) -> str:
        if (page := self.wiki.page(title)) is None:
            similar = "; ".join(self.wiki.similar(title))
            hint = f"Similar titles: {similar}" if similar else "None is close."
            return f"No page has the title [{title}]. {hint}"
        self.page, self.cursor = page, 0
        return "".join(page[:OPENING]).strip()  # sentences carry their own leading space

    def lookup(self, keyword: str) -> str:
        if self.page is None:
            return NO_PAGE
        self.keyword, self.cursor = keyword, self.cursor + 1 if keyword == self.keyword else 1
        matches = [sentence.strip() for sentence in self.page if keyword in fold(sentence)]
        if self.cursor > len(matches):
            return "No more results on this page."
        return f"(Result {self.cursor} / {len(matches)}) {matches[self.cursor - 1]}"

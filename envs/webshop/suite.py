"""The WebShop suite: which catalogue, which goals, which split, and how the papers show pages and read replies."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

import orjson
from pydantic import model_validator

from opid import Action, OpidError, Section, Step, Suite, Task
from opid.data import data_root
from opid.suite import ReplyStyle

from .catalogue import Catalogue
from .goals import Request, category, make_goals, split_as_skill05, split_by_position, split_by_product
from .shop import SEPARATOR, Visit


class WebShop(Suite):
    class Options(Section):
        catalogue: Literal["small", "full"] = "small"
        """The 1,000 products that OPID and AgentOPSD use, or all 1.18M."""
        goals: Literal["synthetic", "human"] | None = None
        """By default, `synthetic` with the small catalogue and `human` with the full one."""
        goal_seed: int | None = None
        """Draws hidden prices and price caps, and orders the goals. By default 0, or 233 with the full catalogue."""
        split: Literal["disjoint", "paper", "skill05"] = "disjoint"
        """`disjoint` evaluates on products that no training goal asks for. The papers' splits are by position."""
        encoder: str = "Qwen/Qwen3-Embedding-0.6B"
        """With `split: skill05`, the last-token encoder by which goals of the type `other` are thinned."""

        @model_validator(mode="after")
        def _fill_in(self) -> Self:
            full = self.catalogue == "full"
            self.goals = self.goals or ("human" if full else "synthetic")
            self.goal_seed = (233 if full else 0) if self.goal_seed is None else self.goal_seed
            if full and self.goals == "synthetic":
                raise ValueError("the full catalogue is played with goals: human; it has millions of synthetic ones")
            return self

    instructions = (
        "You are a shopper in an online store. Find the product that the task describes, choose the options that it "
        "asks for, and buy it. You act with search[words] or click[button]."
    )
    max_turns = 15
    bank = Path(__file__).with_name("skills.json")
    blocking = False

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        folder = self._folder(options)
        if not (requests := folder / f"{options.goals}_goals.json").exists():
            raise OpidError(
                f"WebShop's {options.catalogue} catalogue, with its {options.goals} goals, is not in {folder}. "
                f"Run `opid data webshop{' catalogue=full' if options.catalogue == 'full' else ''}`."
            )
        self.catalogue, rng = Catalogue(folder), random.Random(options.goal_seed)
        self.prices = self.catalogue.draw_prices(rng)
        self.goals = make_goals(map(Request._make, orjson.loads(requests.read_bytes())), self.prices, rng)
        random.Random(options.goal_seed).shuffle(self.goals)
        if options.split == "paper":
            self._indices = split_by_position(len(self.goals), with_dev=options.goals == "human")
        elif options.split == "skill05":
            from opid.encoder import Encoder

            self._indices = split_as_skill05(self.goals, Encoder(options.encoder, "last").encode)
        else:
            self._indices = split_by_product(self.goals)
        self.splits = tuple(self._indices)

    @staticmethod
    def _folder(options: Options) -> Path:
        return data_root() / "webshop" / options.catalogue

    def tasks(self, split: str) -> list[Task]:
        self.check_split(split)
        return [self.task(id) for id in sorted(map(str, self._indices[split]))]

    def task(self, id: str) -> Task:
        """Any goal by its index, including those that the disjoint split leaves out."""
        if not (str(id).isdecimal() and int(id) < len(self.goals)):
            raise OpidError(f"WebShop has no task {id!r}: its ids are 0 to {len(self.goals) - 1}")
        text = self.goals[int(id)].text
        return Task(str(id), category(text), text)

    def open(self, task: Task) -> Visit:
        return Visit(self.catalogue, self.prices, self.goals[int(task.id)])

    def show(self, step: Step) -> tuple[str, Sequence[str]]:
        pieces = step.observation.split(SEPARATOR)
        return SEPARATOR.join(f"'{piece}'" for piece in pieces[pieces.index("Instruction:") + 2 :]), step.commands

    def parse(self, reply: str, style: ReplyStyle) -> Action:
        """As the papers read it: the first of each tag counts, even in the wrong order."""
        text = reply.lower()
        start, end = text.find("<action>"), text.find("</action>")
        if style == "bare":
            return super().parse(text, style)
        if start < 0 or end < 0:
            return Action(text[-20:], False)
        return Action(text[start + len("<action>") : end].strip(), super().parse(reply, style).valid)

    @classmethod
    def install(cls, source: Path | None, options: Options) -> Path:
        from .install import install

        return install(source, cls._folder(options), full=options.catalogue == "full")

"""One visit to the shop: its pages, and what each click does."""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from opid import Step

from .catalogue import Catalogue
from .goals import Goal
from .reward import score

SEPARATOR = " [SEP] "
SEARCH_BAR = "search[<your query>]"
PAGE_SIZE = 10
SUCCESS_REWARD = 10.0
SUB_PAGES = ("description", "features", "reviews")
_ACTION = re.compile(r"(.+)\[(.+)\]")


class Visit:
    def __init__(self, catalogue: Catalogue, prices: NDArray[np.float64], goal: Goal) -> None:
        self.catalogue, self.prices, self.goal = catalogue, prices, goal
        self.reset()

    def reset(self) -> Step:
        self.page: Literal["search", "results", "item", "detail", "receipt"] = "search"
        self.hits: Sequence[int] = ()
        self.results_page = 1
        self.item, self.detail = 0, ""
        self.chosen: dict[str, str] = {}
        self.score = 0.0
        return self._show()

    def step(self, action: str) -> Step:
        """An action that means nothing here, or comes after the purchase, shows the page again."""
        found = _ACTION.match(action) if self.page != "receipt" else None
        name, argument = (found[1], found[2].lower()) if found else ("", "")
        if name == "search":
            self.page, self.results_page, self.hits = "results", 1, self.catalogue.search(argument)
        elif name == "click" and argument != "search" and argument in self.clickables:
            self._click(argument)
        step = self._show()
        step.reward = SUCCESS_REWARD if found and step.success else 0.0
        return step

    def _click(self, button: str) -> None:
        if button == "back to search":
            self.page = "search"
        elif self.page == "results" and button in ("< prev", "next >"):
            self.results_page += 1 if button == "next >" else -1
        elif self.page == "results":
            self.page, self.item, self.chosen = "item", self._listed()[button], {}
        elif button == "< prev":
            self.page = "item" if self.page == "detail" else "results"
        elif button in SUB_PAGES:
            self.page, self.detail = "detail", button
        elif button == "buy now":
            target, bought = map(self.catalogue.product, (self.goal.product, self.item))
            self.page = "receipt"
            self.score = score(self.goal, target, bought, self.chosen.values(), float(self.prices[self.item]))
        else:
            self.chosen[self._option_names()[button]] = button

    def _listed(self) -> dict[str, int]:
        hits = self.hits[(self.results_page - 1) * PAGE_SIZE : self.results_page * PAGE_SIZE]
        return {self.catalogue.product(number).asin.lower(): number for number in hits}

    def _option_names(self) -> dict[str, str]:
        """A value that two options share sets the later one."""
        return {value: name for name, values in self.catalogue.product(self.item).options.items() for value in values}

    def _show(self) -> Step:
        pieces, clickables = self._render()
        self.clickables = dict.fromkeys(name.lower() for name in clickables)
        site = ["WebShop"] if self.page == "search" else []
        return Step(
            SEPARATOR.join(piece.strip() for piece in (*site, "Instruction:", self.goal.text, *pieces)),
            [SEARCH_BAR] * (self.page == "search") + [f"click[{name}]" for name in self.clickables],
            score=self.score,
            done=self.page == "receipt",
            success=self.score == 1,
        )

    def _render(self) -> tuple[list[str], list[str]]:
        """The page's text after the goal, and what can be clicked."""
        if self.page == "search":
            return ["Search"], ["Search"]
        if self.page == "results":
            listed, paging = self._listed(), ["< Prev", "Next >"] if self.results_page > 1 else ["Next >"]
            products = map(self.catalogue.product, listed.values())
            rows = [text for product in products for text in (product.asin, product.title, product.label) if text]
            heading = f"Page {self.results_page} (Total results: {len(self.hits)})"
            return ["Back to Search", heading, *paging, *rows], ["Back to Search", *paging, *listed]
        product, back = self.catalogue.product(self.item), ["Back to Search", "< Prev"]
        if self.page == "receipt":
            return ["Purchased", product.asin, product.title, *map(": ".join, self.chosen.items())], []
        if self.page == "detail":
            texts = {"description": filter(None, [product.description]), "features": product.bullets, "reviews": []}
            return [*back, *texts[self.detail]], back
        options = [text for name, values in product.options.items() for text in (name, *values)]
        buttons = [*map(str.title, SUB_PAGES), "Buy Now"]
        pieces = [*back, *options, product.title, f"Price: {product.label}", "Rating: N.A.", *buttons]
        return list(filter(None, pieces)), [*back, *buttons, *self._option_names()]

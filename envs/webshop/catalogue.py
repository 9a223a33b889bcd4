"""An indexed catalogue on disk. It is memory-mapped, so all episodes and all ranks on a node share one copy."""

import functools
import json
import random
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray
from tqdm import tqdm

from ..bm25 import BM25
from ..store import Store

MAX_HITS = 50


class Product(NamedTuple):
    asin: str
    title: str
    description: str
    bullets: list[str]
    prices: list[float]  # one price, or the two ends of a range
    options: dict[str, list[str]]
    query: str  # the search that the listing was scraped from
    categories: list[str]
    attributes: list[str]  # hidden from the shopper
    nouns: list[str]  # of the title

    @property
    def label(self) -> str:
        return " to ".join(f"${price}" for price in self.prices)

    @property
    def document(self) -> str:
        """What a search can find."""
        options = ", and ".join(f"{name}: {', '.join(values)}" for name, values in self.options.items())
        return " ".join([self.title, self.description, *self.bullets[:1], options])


class Catalogue:
    """Products are numbered in file order, which seeds their prices. The index has them in asin order, for its ties."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._records = Store(folder)
        self._by_asin, self._ranges = (
            np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in ("by_asin", "ranges")
        )
        self.product = functools.lru_cache(maxsize=2048)(self._read)
        self.search = functools.lru_cache(maxsize=256)(self._search)  # the episodes of a group repeat their queries

    def __len__(self) -> int:
        return len(self._by_asin)

    def _read(self, number: int) -> Product:
        return Product(*self._records[number])

    @functools.cached_property
    def index(self) -> BM25:
        return BM25.open(self.folder / "index")

    def _search(self, query: str) -> list[int]:
        return self._by_asin[[document for document, _ in self.index.search(query, MAX_HITS)]].tolist()

    def draw_prices(self, rng: random.Random) -> NDArray[np.float64]:
        """[products]: what each really costs. Its label shows only the range."""
        prices, ranged = self._ranges[:, 0].copy(), ~np.isnan(self._ranges[:, 1])
        prices[ranged] = list(map(rng.uniform, *self._ranges[ranged].T.tolist())) if ranged.any() else []
        return prices

    @staticmethod
    def write(products: Iterable[Product], folder: Path) -> None:
        ranges, asins = array("d"), []

        def record(product: Product) -> orjson.Fragment:
            ranges.extend([*product.prices, np.nan][:2])
            asins.append(product.asin)
            # Scraped text may hold half a surrogate pair, which no tokenizer takes.
            return orjson.Fragment(json.dumps(product, ensure_ascii=False).encode(errors="replace"))

        Store.write(map(record, products), folder)
        by_asin: NDArray[np.intp] = np.argsort(np.array(asins))
        np.save(folder / "by_asin.npy", by_asin)
        np.save(folder / "ranges.npy", np.reshape(ranges, (-1, 2)))
        read = Catalogue(folder)._read
        numbers = tqdm(by_asin, desc="indexing", unit=" products", disable=None)
        BM25.build((read(number).document for number in numbers), folder / "index")

"""Reads WebShop's published files. The product file is one JSON list of several gigabytes, so it is streamed."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated, Any

from pydantic import BaseModel, BeforeValidator, TypeAdapter, ValidationError

from opid import OpidError
from opid.data import DAMAGED, DECOMPRESSORS
from opid.reading import explain

from .catalogue import Product

CHUNK = 1 << 23  # characters read at once; no product comes near it
_OPENING, _COMMA, _CLOSING = re.compile(r"\s*\[\s*"), re.compile(r"\s*,\s*"), re.compile(r"\s*\]\s*")


def _prices(label: Any) -> list[float]:
    if label and "$" not in str(label):
        raise ValueError(f"{label!r} should be written like '$18.50' or '$20 - $29.20'")
    return [float(re.sub(r"[^\d.]", "", part)) for part in str(label or "$100").split("$")[1:3]]


Text = Annotated[str, BeforeValidator(lambda value: value or "")]
Texts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or [])]


class Value(BaseModel):
    value: str


class Listing(BaseModel):
    asin: str
    name: Text
    full_description: Text = ""
    small_description: Texts = []
    pricing: Annotated[list[float], BeforeValidator(_prices)] = [100.0]
    customization_options: Annotated[dict[str, list[Value] | None], BeforeValidator(lambda value: value or {})] = {}
    query: Text
    product_category: Text

    def product(self, attributes: list[str], nouns: list[str]) -> Product:
        options = {
            name.lower(): [choice.value.strip().replace("/", " | ").lower() for choice in choices]
            for name, choices in self.customization_options.items()
            if choices is not None
        }
        categories = [part.strip() for part in self.product_category.split("\u203a")]
        shown = (self.asin, self.name, self.full_description, self.small_description, self.pricing, options)
        return Product(*shown, self.query.lower().strip(), categories, attributes, nouns)


class Mined(BaseModel):
    attributes: Texts = ["DUMMY_ATTR"]
    instruction: str | None = None
    instruction_attributes: Texts = []


class Written(BaseModel):
    instruction: str
    instruction_attributes: Texts
    instruction_options: Texts


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[IO[str]]:
    try:
        with DECOMPRESSORS.get(path.suffix, open)(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except (ValueError, *DAMAGED) as error:
        raise OpidError(f"cannot read {path}: {error}. Fix it or, if it was downloaded, delete it.") from None


def read_table[T](path: Path | None, entry: type[T]) -> dict[str, T]:
    """A JSON object keyed by asin. Without a file, it is empty."""
    if path is None:
        return {}
    with _opened(path) as file:
        try:
            return TypeAdapter(dict[str, entry]).validate_python(json.load(file))  # type: ignore[valid-type]
        except ValidationError as error:
            raise ValueError(explain(error)) from None


def read_listings(path: Path) -> Iterator[Listing]:
    """The products that the shop stocks, in file order."""
    seen = set()
    with _opened(path) as file:
        for line, item in _items(file):
            asin = str(item.get("asin", "")) if isinstance(item, dict) else ""
            if asin == "nan" or len(asin) > 10 or asin in seen:
                continue
            try:
                yield Listing.model_validate(item)
            except ValidationError as error:
                raise ValueError(f"line {line}, product {asin or 'without an asin'}, {explain(error)}") from None
            seen.add(asin)
        if not seen:
            raise ValueError("it lists no product")


def _items(file: IO[str]) -> Iterator[tuple[int, Any]]:
    """Each item of a JSON list, with the line that it starts on."""
    text, at, line, lead, decoder = "", 0, 1, _OPENING, json.JSONDecoder()
    while True:
        if len(text) - at < CHUNK and (more := file.read(2 * CHUNK)):
            text, at = text[at:] + more, 0
        if not (found := lead.match(text, at)):
            if lead is _COMMA and _CLOSING.fullmatch(text, at):
                return
            raise ValueError(f"line {line}: expected {'[' if lead is _OPENING else ', or ]'} in a list of products")
        line += found[0].count("\n")
        if _CLOSING.fullmatch(text, found.end()):
            return
        try:
            item, at = decoder.raw_decode(text, found.end())
        except json.JSONDecodeError as error:
            line += text.count("\n", found.end(), error.pos)
            raise ValueError(f"line {line}: {error.msg} (near {text[error.pos : error.pos + 30]!r})") from None
        yield line, item
        line, lead = line + text.count("\n", found.end(), at), _COMMA

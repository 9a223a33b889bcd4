"""The options of `search`, which `opid data search` and `opid retriever` share."""

from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from opid.data import data_root
from opid.section import Names, UserPath

from .questions import QuestionOptions

MAX_TOP_K = 1000


class SearchOptions(QuestionOptions):
    collection: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] = "default"
    """Names a set of imported questions and its corpus, so that several can sit in one data root."""
    searches: NonNegativeInt = 3
    """Searches allowed. An episode has one turn more, for the answer."""
    top_k: Annotated[int, Field(gt=0, le=MAX_TOP_K)] = 3
    """Passages per search."""
    results: Literal["plain", "paper"] = "plain"
    """`paper` shows passages JSON-encoded, as the papers did, which costs tokens and garbles accented names."""
    retriever: Literal["bm25", "dense", "http"] = "bm25"
    """`bm25` and `dense` search the imported corpus in process. `http` asks the servers in `urls`."""
    encoder: str = "intfloat/e5-small-v2"
    """For `dense`: an e5 model, as a Hugging Face id or a folder. The papers use `intfloat/e5-base-v2`."""
    device: str = "cpu"
    """For `dense`: where the encoder runs, such as `cuda`. The index stays on the CPU."""
    index: UserPath | None = None
    """For `dense`: a FAISS file made elsewhere, whose row i is passage i. By default one is built."""
    urls: Names = []
    """For `http`: Search-R1, verl-agent or `opid retriever` servers. By default `http://127.0.0.1:8000/retrieve`."""
    timeout: PositiveFloat = 60
    """For `http`: seconds to wait for one reply."""
    tries: PositiveInt = 4
    """For `http`: tries per request, on lost connections, time-outs and server errors."""

    @field_validator("urls")
    @classmethod
    def _plain_urls(cls, urls: list[str]) -> list[str]:
        for url in urls:
            if urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname or {"@", "?"} & {*url}:
                raise ValueError("give URLs like http://127.0.0.1:8000/retrieve, with no password or query")
        return urls

    @model_validator(mode="after")
    def _none_ignored(self) -> Self:
        for name, retriever in (("urls", "http"), ("index", "dense")):
            if getattr(self, name) and self.retriever != retriever:
                raise ValueError(f"{name} is used only with retriever={retriever}")
        return self

    @property
    def folder(self) -> Path:
        return data_root() / "search" / self.collection

    @property
    def install_command(self) -> str:
        return "opid data search" + f" collection={self.collection}" * (self.collection != "default")

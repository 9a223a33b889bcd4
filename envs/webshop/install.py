"""`opid data webshop`: from the published files to an indexed catalogue with its goals."""

import functools
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson
from tqdm import tqdm

from opid import OpidError
from opid.data import DECOMPRESSORS, download, unpack
from opid.files import staged

from .catalogue import Catalogue, Product
from .goals import Request
from .listings import Mined, Written, read_listings, read_table

DRIVE_URL = "https://drive.google.com/uc?id={}"
DRIVE_IDS = {
    "items_shuffle_1000": "1EgHdxQ_YxqIQlvvq5iKlCrkEKR6-j0Ib",
    "items_ins_v2_1000": "1IduG0xl544V_A_jv3tHXC0kyFi7PnyBu",
    "items_shuffle": "1A2whVgOO0euk5O13n2iYDM0bQRkkRduB",
    "items_ins_v2": "1s2j6NgHljiZzQNL3veZaAiyW_qDEgBNi",
    "items_human_ins": "14Kb5SPBk_jfdLZ_CDBNitW98QLDlKR5O",
}


def install(source: Path | None, target: Path, full: bool) -> Path:
    size = "" if full else "_1000"
    if source is None:
        tagger()  # no nouns are published: say so before the download, not after it
        for name in (f"items_ins_v2{size}", "items_human_ins", f"items_shuffle{size}"):
            source = download(DRIVE_URL.format(DRIVE_IDS[name]), f"webshop/{name}.json").parent
        assert source
    with staged(target) as folder, tempfile.TemporaryDirectory(dir=folder) as unpacked:
        files = _find(source, Path(unpacked))
        for name in (f"items_shuffle{size}", f"items_ins_v2{size}", *["items_human_ins"] * full):
            if name not in files:
                other = "small" if full else "full"
                raise OpidError(
                    f"found no {name}.json (or .json.xz, or .json.gz) at {source}. "
                    f"If these are the files of the {other} catalogue, add catalogue={other}."
                )
        _convert(files, size, folder)
    return target


def _find(source: Path, scratch: Path) -> dict[str, Path]:
    """The JSON files in a folder, in an archive, or beside a product file, by name. The least nested one wins."""
    if source.is_dir():
        files = list(source.rglob("*.json*"))
    elif source.name.startswith("items_shuffle") and ".json" in source.suffixes:
        files = [source, *(file for file in source.parent.glob("*.json*") if "items_shuffle" not in file.name)]
    elif ".json" in source.suffixes:
        raise OpidError(f"--from takes a folder, an archive, or a file named items_shuffle*.json, not {source.name}.")
    else:
        unpack(source, scratch)
        files = list(scratch.rglob("*.json*"))
    files.sort(key=lambda file: (len(file.parts), file), reverse=True)
    return {file.name.partition(".json")[0]: file for file in files if file.suffix in (".json", *DECOMPRESSORS)}


def _convert(files: dict[str, Path], size: str, folder: Path) -> None:
    mined = read_table(files[f"items_ins_v2{size}"], Mined)
    written = read_table(files.get(f"items_human_ins{size}") or files.get("items_human_ins"), list[Written])
    nouns = read_table(files.get(f"title_nouns{size}") or files.get("title_nouns"), list[str])
    requests: dict[str, list[Request]] = {"synthetic": [], "human": []}

    def products() -> Iterator[Product]:
        listings = enumerate(
            tqdm(read_listings(files[f"items_shuffle{size}"]), "reading", unit=" products", disable=None)
        )
        for batch in itertools.batched(listings, 256):
            untagged = {listing.asin: listing.name for _, listing in batch if listing.asin not in nouns}
            nouns.update(zip(untagged, title_nouns(list(untagged.values()))))
            for number, listing in batch:
                facts = mined.pop(listing.asin, None) or Mined()
                product = listing.product(facts.attributes, nouns.pop(listing.asin))
                if size and facts.instruction is not None:
                    request = Request(number, facts.instruction, facts.instruction_attributes, product.options)
                    requests["synthetic"].append(request)
                requests["human"] += (
                    Request(number, one.instruction, one.instruction_attributes, one.instruction_options)
                    for one in written.get(listing.asin, ())
                    if one.instruction_attributes
                )
                yield product

    Catalogue.write(products(), folder)
    if not any(requests.values()):
        raise OpidError(f"no instruction is for a product of {files[f'items_shuffle{size}']}: the files do not match.")
    for kind, found in requests.items():
        if found:
            (folder / f"{kind}_goals.json").write_bytes(orjson.dumps(found, default=tuple))


def title_nouns(titles: list[str]) -> list[list[str]]:
    parsed = tagger().pipe(title.encode(errors="replace").decode() for title in titles) if titles else ()
    return [[word.text.lower() for word in title if word.pos_ in ("NOUN", "PROPN")] for title in parsed]


@functools.cache
def tagger() -> Any:
    try:
        import spacy

        return spacy.load("en_core_web_sm", exclude=["parser", "ner", "lemmatizer"])
    except (ImportError, OSError) as error:
        raise OpidError(
            f"WebShop's reward compares the nouns of product titles, and tagging them needs spaCy ({error}).\n"
            "Run `pip install spacy && python -m spacy download en_core_web_sm`, then this command again. "
            "Or use --from with a folder whose title_nouns.json covers every product."
        ) from None

"""Reads tables as people keep them."""

import contextlib
import itertools
import tarfile
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import orjson

from opid import OpidError
from opid.data import DAMAGED, DECOMPRESSORS, data_root, unpack
from opid.extras import require

Row = dict[str, Any]


@contextlib.contextmanager
def tables(sources: Iterable[Path]) -> Iterator[list[Path]]:
    """The tables among these files and folders. Archives are unpacked for as long as the block runs."""

    def find(path: Path) -> list[Path]:
        if path.is_dir():
            inside = sorted(file for file in path.rglob("*") if "/." not in f"/{file.relative_to(path).as_posix()}")
            wanted = [file for file in inside if file.is_file() and {".jsonl", ".json", ".parquet"} & {*file.suffixes}]
            return [table for file in wanted for table in find(file)]
        with _readable(path):
            # By content, since the official wiki-18.jsonl.gz is a tar archive.
            if not (zipfile.is_zipfile(path) or tarfile.is_tarfile(path)):
                return [path]
        folder = Path(tempfile.mkdtemp(dir=scratch), path.name)
        unpack(path, folder)
        return find(folder) if folder.exists() else []

    data_root().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unpacked-", dir=data_root()) as scratch:
        yield [table for source in sources for table in find(source)]


@contextlib.contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, *DAMAGED) as error:
        raise OpidError(f"cannot read {path}, which may be cut short or misnamed: {error}") from None


def read_rows(path: Path) -> Iterator[tuple[str, Row]]:
    """Each object of a JSON Lines, JSON or Parquet file, after the words that locate it in an error."""
    with _readable(path):
        for where, row in _parquet_rows(path) if path.suffix == ".parquet" else _json_rows(path):
            if not isinstance(row, dict):
                raise OpidError(f"{where}: a row must be a JSON object")
            yield where, row


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    require("pyarrow", "reading Parquet")
    from pyarrow.parquet import ParquetFile

    batches = ParquetFile(path).iter_batches(1024)
    return _numbered(path, (row for batch in batches for row in batch.to_pylist()))


def _json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    with DECOMPRESSORS.get(path.suffix, open)(path, "rb") as file:
        for count, (number, line) in enumerate(pair for pair in enumerate(file, 1) if pair[1].strip()):
            if count == 0 and line.lstrip(b"\xef\xbb\xbf \t").startswith(b"["):  # one array holds every row
                yield from _numbered(path, _parse(line + file.read(), path, number))
            elif line.strip(b"\xef\xbb\xbf \t\r\n"):
                yield f"{path}, line {number}", _parse(line.rstrip(), path, number)


def _numbered(path: Path, rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return zip((f"{path}, row {number}" for number in itertools.count(1)), rows)


def _parse(content: bytes, path: Path, line: int) -> Any:
    try:
        return orjson.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line += content.count(b"\n", 0, error.start)
        raise OpidError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except orjson.JSONDecodeError as error:
        raise OpidError(
            f"{path}, line {line + error.lineno - 1}: {error.msg}. Give one JSON object a line, or one JSON array."
        ) from None

"""JSON rows on disk, any of which can be read alone. They are memory-mapped, so the ranks on a node share one copy."""

import hashlib
import mmap
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson


class Store:
    def __init__(self, folder: Path) -> None:
        self.digest = (folder / "digest").read_text()
        self.ends = np.asarray(np.load(folder / "ends.npy", mmap_mode="r"))
        with (folder / "rows.jsonl").open("rb") as file:
            self.content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    @staticmethod
    def write(rows: Iterable[Any], folder: Path) -> int:
        ends, digest = array("q", [0]), hashlib.sha256()
        folder.mkdir(exist_ok=True)
        with (folder / "rows.jsonl").open("wb") as file:
            for row in rows:
                line = orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
                ends.append(ends[-1] + file.write(line))
                digest.update(line)
        np.save(folder / "ends.npy", ends)
        (folder / "digest").write_text(digest.hexdigest()[:12])
        return len(ends) - 1

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, number: int) -> Any:
        return orjson.loads(self.content[self.ends[number] : self.ends[number + 1]])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

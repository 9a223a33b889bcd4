"""The data root, and the plumbing behind `opid data`."""

import bz2
import gzip
import lzma
import os
import tarfile
import zipfile
import zlib
from pathlib import Path
from typing import Any

from opid.errors import OpidError

DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
DAMAGED = (OSError, EOFError, lzma.LZMAError, zlib.error)  # what they raise on a file that is cut short or misnamed


def data_root() -> Path:
    return Path(os.environ.get("OPID_DATA") or "~/.cache/opid").expanduser()


def download(url: str, name: str) -> Path:
    """Fetch a file once, resuming an interrupted transfer."""
    import gdown

    target = data_root() / "downloads" / name
    if target.exists():  # a transfer gets this name only once it is whole
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        gdown.download(url, str(target), resume=True, use_cookies=False)
    except Exception as error:  # gdown raises its own errors and those of requests
        raise OpidError(f"cannot download {url}: {error}\nTry again, or fetch it yourself and use --from.") from None
    return target


def unpack(archive: Path, folder: Path) -> None:
    """Extract a zip or tar archive. No member can land outside `folder`."""
    try:
        if zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as zipped:
                zipped.extractall(folder)
        else:
            with tarfile.open(archive) as tarred:
                tarred.extractall(folder, filter="data")
    except (tarfile.TarError, zipfile.BadZipFile, *DAMAGED) as error:
        raise OpidError(f"cannot unpack {archive}, which should be a whole zip or tar archive: {error}") from None

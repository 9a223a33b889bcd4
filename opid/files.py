"""Writes that neither a crash nor a power cut can leave half done."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A scratch folder that replaces `target` only once the block has finished."""
    scratch, old = _scratch(target), target.with_name(f".{target.name}.old")

    def tidy() -> None:
        # A folder cannot be renamed onto another. If we stopped between the two renames, the old one comes back.
        if old.exists() and not target.exists():
            old.rename(target)
        remove(scratch)
        if old.exists():
            remove(old.rename(scratch))

    tidy()
    scratch.mkdir(parents=True)
    try:
        yield scratch
        sync(*scratch.rglob("*"), scratch)
        if target.exists():
            target.rename(old)
        scratch.rename(target)
        sync(target.parent)
    finally:
        tidy()


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    """Readers see the old file or the new one, never a part. Unless `durable`, a power cut may still empty it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        scratch.write_bytes(content)
        sync(*[scratch] * durable)
        scratch.replace(path)
        sync(*[path.parent] * durable)
    finally:
        scratch.unlink(missing_ok=True)


def set_aside(path: Path) -> None:
    """Move a file that is about to be replaced into `earlier/` beside it."""
    (folder := path.parent / "earlier").mkdir(exist_ok=True)
    path.replace(folder / f"{path.stem}.{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}{path.suffix}")


def sync(*paths: Path) -> None:
    """Wait until these files, or these folders' lists of names, are on the disk."""
    for path in filter(Path.exists, paths):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if not path.is_dir():  # some network file systems cannot sync a folder
                raise
        finally:
            os.close(descriptor)


def discard(folder: Path) -> None:
    """Delete a folder so that no part of it is ever left under its name."""
    remove(_scratch(folder))
    remove(folder.rename(_scratch(folder)))


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _scratch(target: Path) -> Path:
    return target.with_name(f".{target.name}.partial")

"""Writes a file whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
import uuid
from pathlib import Path

_DRAFTS = "." + "[0-9a-f]" * 32 + ".tmp"
_ABANDONED = 600  # seconds, after which no other process can still be writing a draft


def write_whole(file: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, never a part. A link and the file's permissions stay."""
    file = file.resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    for old in file.parent.glob(_DRAFTS):  # of a process that was killed
        with contextlib.suppress(OSError):
            if time.time() - old.stat().st_mtime > _ABANDONED:
                old.unlink()
    draft = file.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as opened:
            opened.write(content)
            opened.flush()
            os.fsync(opened.fileno())
        if file.exists():
            shutil.copymode(file, draft)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)

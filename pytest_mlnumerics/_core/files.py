"""Writes a file whole or not at all."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path


def write_whole(file: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, never a part. A link and the file's permissions stay."""
    file = file.resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    # A folder, since a temporary file would be readable by its owner alone.
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=file.parent) as folder:
        draft = Path(folder, "draft")
        with draft.open("wb") as opened:
            opened.write(content)
            opened.flush()
            os.fsync(opened.fileno())
        if file.exists():
            shutil.copymode(file, draft)
        draft.replace(file)

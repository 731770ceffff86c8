"""Writes edits of tolerances as a diff for `git apply`. It changes nothing but those keywords and their commas."""

from __future__ import annotations

import ast
import difflib
import io
import itertools
import os
import re
import tokenize
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from .._core.frames import is_installed
from .edits import Edits
from .written import KEYWORDS, WrittenCall, literals_of

_Edit = tuple[WrittenCall, Mapping[str, float], Mapping[str, float]]
_Change = tuple[int, int, bytes]  # a span of the source, and what takes its place


class Diff(NamedTuple):
    content: bytes
    summary: str


def as_diff(edits: Edits, root: Path) -> Diff:
    measured = [edit for edit in edits if Path(edit[0].file).is_relative_to(root) and not is_installed(edit[0].file)]
    wanted = [(call, old, new) for call, old, new in measured if new is not None]
    content, made = b"", []
    for file, own in itertools.groupby(wanted, lambda edit: edit[0].file):
        name = Path(file).relative_to(root).as_posix()
        if name.isprintable() and Path(file).is_file():
            before = Path(file).read_bytes()
            after, applied = _edited(before, own)
            content += _unified(os.fsencode(name), before, after)
            made += applied
    deleted, with_literals = sum(not new for _, _, new in made), sum(bool(old) for _, old, _ in measured)
    summary = (
        f"it deletes the tolerances of {deleted:,} of {with_literals:,} calls, and sets {len(made) - deleted:,} anew"
    )
    return Diff(content, summary)


def _edited(content: bytes, edits: Iterable[_Edit]) -> tuple[bytes, list[_Edit]]:
    """The file's new content, and the edits that were made. One whose call is no longer there is left out."""
    try:
        encoding = tokenize.detect_encoding(io.BytesIO(content).readline)[0]
        source = content.decode(encoding).encode()  # the parser counts columns in UTF-8
        tree = _parsed(source)
    except (SyntaxError, UnicodeError):  # it has changed during the run
        return content, []
    starts = [0, *itertools.accumulate(map(len, source.splitlines(keepends=True)))]
    calls: dict[tuple[int, int], list[ast.Call]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            calls.setdefault((node.lineno, node.col_offset), []).append(node)

    changes, applied = [], []
    for edit in edits:
        place, old, new = edit
        # In `isclose(a, b).all()` two calls begin at one place.
        for call in calls.get(place[1:], ()):
            if literals_of(call) == old and len(call.args) + len(call.keywords) - len(old) >= 2:
                start, end = _span(call, starts)
                if (text := _with_literals(source[start:end], new)) is not None:
                    changes.append((start, end, text))
                    applied.append(edit)
    pieces, position = [], 0
    for start, end, text in sorted(changes):
        if start >= position:  # a call inside another's arguments waits for the next run
            pieces += [source[position:start], text]
            position = end
    return b"".join([*pieces, source[position:]]).decode().encode(encoding), applied


def _with_literals(text: bytes, literals: Mapping[str, float]) -> bytes | None:
    """The source of one call, with other tolerances. None if its layout is too unusual."""
    try:
        expected = _without_tolerances(_call(text))
        for name in literals or reversed(KEYWORDS):
            start, end, new = _change(text, name, literals.get(name))
            text = text[:start] + new + text[end:]
        call = _call(text)
    except SyntaxError:
        return None
    return text if literals_of(call) == literals and _without_tolerances(call) == expected else None


def _change(text: bytes, name: str, value: float | None) -> _Change:
    call, starts = _call(text), [0, *itertools.accumulate(map(len, text.splitlines(keepends=True)))]
    keyword = next((keyword for keyword in call.keywords if keyword.arg == name), None)
    if value is None:
        return _deletion(text, *_span(keyword, starts)) if keyword else (0, 0, b"")
    number = re.sub(r"e([-+])0", r"e\1", repr(float(value))).encode()
    if keyword:
        return *_span(keyword.value, starts), number
    end = _span(call.keywords[-1] if call.keywords else call.args[-1], starts)[1]
    return end, end, b", %s=%s" % (name.encode(), number)


def _deletion(text: bytes, start: int, end: int) -> _Change:
    before, after = text[:start], text[end:]
    if comma := re.search(rb",[ \t]*\Z", before):  # it follows another argument on its line
        return comma.start(), end, b""
    if own_line := re.match(rb"[ \t]*,?[ \t]*\r?\n", after):
        return len(before.rstrip(b" \t")), end + own_line.end(), b""
    if following := re.match(rb"[ \t]*,[ \t]*|[ \t]*(?=#)", after):  # another argument or a comment takes its place
        return start, end + following.end(), b""
    # Only the closing parenthesis is left, which goes up to the last argument unless a comment is in the way.
    above = re.search(rb"^[^#\n]*(,)[ \t]*\\?\r?\n[ \t]*\Z", before, re.MULTILINE)
    return above.start(1) if above else start, end, b""


def _span(node: ast.expr | ast.keyword, starts: list[int]) -> tuple[int, int]:
    assert node.end_lineno is not None and node.end_col_offset is not None
    return starts[node.lineno - 1] + node.col_offset, starts[node.end_lineno - 1] + node.end_col_offset


def _parsed(source: bytes) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source.decode())


def _call(text: bytes) -> ast.Call:
    statement = _parsed(text).body[0]
    if not isinstance(statement, ast.Expr) or not isinstance(statement.value, ast.Call):
        raise SyntaxError
    return statement.value


def _without_tolerances(call: ast.Call) -> str:
    return ast.dump(ast.Call(call.func, call.args, [x for x in call.keywords if x.arg not in KEYWORDS]))


def _unified(name: bytes, before: bytes, after: bytes) -> bytes:
    """git ends a name that has spaces at a tab, and splits lines only at a line feed."""
    ending = b"\t" * (b" " in name)
    sides = (io.BytesIO(side).readlines() for side in (before, after))
    lines = difflib.diff_bytes(
        difflib.unified_diff, next(sides), next(sides), b"a/" + name + ending, b"b/" + name + ending
    )
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)

import subprocess
import textwrap

import pytest

HEAD = """\
import functools

import numpy as np
import pytest

from pytest_mlnumerics import allclose, assert_close

x = np.linspace(1, 2, 5)
near, off, tiny = x * (1 + 1e-9), x * (1 + 1e-4), x * 1e-9
TOLERANCE = 1e-3
with_nan = functools.partial(assert_close, equal_nan=True)
loosely = functools.partial(assert_close, rtol=0.01)


def solve(x, rtol):
    return x + 0


def passes_on(a, b, **tolerances):
    assert_close(a, b, **tolerances)


def has_a_default(a, b, rtol=1e-12, atol=None):
    assert_close(a, b, rtol=rtol, atol=atol)


class Base:
    def close(self, a, b, rtol=None, atol=None):
        passes_on(a, b, rtol=rtol, atol=atol)


base = Base()
"""

CHANGED = {
    "assert_close(near, x, rtol=1e-3, atol=1e-3)  # é": "assert_close(near, x)  # é",
    "assert_close(near, x, atol=1e-3, err_msg='é, rtol=1', rtol=1e-3)": "assert_close(near, x, err_msg='é, rtol=1')",
    "assert allclose(near, x, rtol=1e-3), 'why'": "assert allclose(near, x), 'why'",
    "assert_close(solve(x, rtol=1e-3), x, rtol=1e-3)": "assert_close(solve(x, rtol=1e-3), x)",
    "assert_close(near, x,\n             rtol=1e-3,\n             atol=1e-3)": "assert_close(near, x)",
    "assert_close(near, x,  # why\n             rtol=1e-3)": "assert_close(near, x,  # why\n             )",
    "assert_close(\n    near,\n    x,\n    rtol=1e-3,\n    atol=1e-3,  # why\n)": (
        "assert_close(\n    near,\n    x,\n    # why\n)"
    ),
    "assert_close(\n    near, x,\n    rtol=1e-3, atol=1e-3, equal_nan=True\n)": (
        "assert_close(\n    near, x,\n    equal_nan=True\n)"
    ),
    "passes_on(near, x, rtol=1e-3)": "passes_on(near, x)",
    "base.close(near, x, atol=1e-3)": "base.close(near, x)",
    "with_nan(near, x, rtol=1e-3)": "with_nan(near, x)",
    "assert np.allclose(tiny + 0, tiny)": "assert np.allclose(tiny + 0, tiny, rtol=1e-12, atol=0.0)",
    "np.testing.assert_allclose(tiny + 0, tiny, atol=1e-6)": (
        "np.testing.assert_allclose(tiny + 0, tiny, atol=0.0, rtol=1e-12)"
    ),
    "assert_close(off * 1e-9, tiny, atol=1e-3)": "assert_close(off * 1e-9, tiny, atol=1.5e-13, rtol=0.0001)",
}
LEFT_ALONE = [
    "assert_close(off, x, rtol=1e-3)",
    "assert_close(x * (1 + 1.3e-7), x, rtol=1e-3)",  # the default would pass, without room to spare
    "assert_close(x + 0, x, rtol=0, atol=0)",
    "assert_close(near, x, rtol=1e-8)",
    "for y in near, off:\n    assert_close(y, x, rtol=1e-3)",
    "assert not allclose(2 * x, x, rtol=1e-3)",
    "assert_close(near, x, rtol=TOLERANCE, atol=1e-3)",
    "assert allclose(near, x, 1e-3)",
    "assert_close(solve(x, rtol=1e-3), x)",
    "has_a_default(near, x, rtol=1e-3)",
    "loosely(near, x, rtol=1e-3)",
    "assert np.allclose(near, x, rtol=1e-3)",
    "assert allclose(near, x, rtol=1e-3) or allclose(off, x, rtol=1e-3)",
    "if False:\n    assert_close(near, x, rtol=1e-3)",
]
WITH_A_SKIPPED_CASE = """

@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.skip)])
def test_on_each_device(device):
    assert_close(near, x, rtol=1e-3)
"""


def module_with(statements):
    tests = (f"\n\ndef test_{number}():\n{textwrap.indent(text, '    ')}\n" for number, text in enumerate(statements))
    return HEAD + WITH_A_SKIPPED_CASE + "".join(tests)


def patched(run, file, content, *options):
    file.write_bytes(content)
    result = run(None, "--mlnumerics-audit", "--mlnumerics-report=edits.patch", *options)
    assert file.read_bytes() == content
    if (file.parent / "edits.patch").read_bytes():
        subprocess.run(["git", "apply", "--whitespace=nowarn", "edits.patch"], cwd=file.parent, check=True)
    return result, file.read_bytes()


@pytest.mark.parametrize("options", [(), ("-n2",)], ids=["alone", "xdist"])
def test_needless_tolerances_go_and_nothing_else_changes(run, pytester, options):
    before, after = (module_with([*side, *LEFT_ALONE]).encode() for side in (CHANGED, CHANGED.values()))
    result, content = patched(run, pytester.path / "test_it.py", before, *options)
    assert content.decode() == after.decode()
    result.stdout.fnmatch_lines(["report written to *: it deletes the tolerances of 11 of * calls, and sets 3 anew"])
    assert run(None).parseoutcomes() == result.parseoutcomes()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.rstrip().encode("utf-8-sig"),
        lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    ],
    ids=["CRLF", "a BOM and no last newline", "Latin-1"],
)
def test_a_file_stays_as_it_was_saved(run, pytester, saved):
    before, after = (saved(module_with(side)) for side in (CHANGED, CHANGED.values()))
    assert patched(run, pytester.path / "test_with a space.py", before)[1] == after


def test_a_run_that_stops_early_or_leaves_out_a_case_changes_nothing(run, pytester):
    file, statement = pytester.path / "test_it.py", "assert_close(near, x, rtol=1e-3)"
    content = module_with([statement, "assert False", "pass"]).encode()
    assert patched(run, file, content, "-x")[1] == content
    content = content.replace(b", marks=pytest.mark.skip", b"")
    assert patched(run, file, content, "-k", "cpu")[1] == content

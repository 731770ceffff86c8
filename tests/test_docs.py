"""Runs the code blocks of the README and the manual.

A page's Python blocks make one test module, or its conftest.py if they say so, and its ini blocks its
configuration. A test that ends in `# fails` must fail, with the page's text blocks as its report.
"""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A declared suite has twenty tests, and compiling takes a minute for each dtype.
QUICK = "not TestSiLU or (float32 and not test_transforms)"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def without_figures(line):
    """The last digits of a rounding error depend on the processor."""
    return " ".join(re.sub(r"-?\d[\d.e+-]*", "0", line).split())


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_code_blocks_run(run, pytester, page):
    hooks = [block for block in blocks(page, "python") if block.startswith("# conftest.py")]
    source = "\n".join(block for block in blocks(page, "python") if block not in hooks)
    pytester.makeconftest("\n".join(hooks))
    pytester.makeini("\n".join(blocks(page, "ini")) or "[pytest]")
    result = run(source, "--mlnumerics-update", "--mlnumerics-audit", "-k", QUICK)
    outcomes = result.parseoutcomes()
    assert (outcomes.get("failed", 0), outcomes.get("errors", 0)) == (source.count("# fails\n"), 0)
    assert (
        sum(outcomes.values()) - outcomes.get("deselected", 0)
        >= source.count("def test_") + source.count("= op_suite(")
        > 0
    )
    printed = without_figures(re.sub(r"^E ", "", result.stdout.str(), flags=re.M))
    for line in "".join(blocks(page, "text")).splitlines():
        assert without_figures(line) in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []

"""Writes docs/api.md from the docstrings. Run it after changing one; a test requires the page to be up to date."""

import inspect
import re
import textwrap
from pathlib import Path

import pytest

import pytest_mlnumerics
from pytest_mlnumerics import dropin, strategies
from pytest_mlnumerics.plugin import allclose_fixture, fixtures, hookspecs, marker_help, options

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
HEAD = """# Reference

Everything here but the strategies, drop-ins, markers and fixtures is imported from `pytest_mlnumerics`. This page is
written from the docstrings by `scripts/write_api.py`, so `help()` shows the same text."""
FIXTURES = ("assert_close", "allclose", "tolerance", "gradcheck", "assert_golden")
FIXTURES_OWN_FUNCTIONS = {"allclose": allclose_fixture.allclose, "assert_golden": fixtures._assert_golden}


def signature(name, value):
    """Without annotations, which would bury the names."""
    if isinstance(value, type) and issubclass(value, Exception):
        return name
    shown = []
    for parameter in inspect.signature(value).parameters.values():
        is_plain = parameter.default is parameter.empty or not re.search("[<>]", repr(parameter.default))
        default = parameter.default if is_plain else type("Elided", (), {"__repr__": lambda _: "..."})()
        shown.append(parameter.replace(annotation=parameter.empty, default=default))
    return f"{name}{inspect.Signature(shown)}".replace("'", '"')


def entries():
    """For each section, the signature and the docstring of each of its members."""

    def described(module, names):
        return [(signature(name, getattr(module, name)), getattr(module, name).__doc__) for name in names]

    public = {name: getattr(pytest_mlnumerics, name) for name in pytest_mlnumerics.__all__}
    given = [(signature(name, function), function.__doc__) for name, function in FIXTURES_OWN_FUNCTIONS.items()]
    return {
        "Functions": described(pytest_mlnumerics, [name for name, x in public.items() if inspect.isfunction(x)]),
        "Strategies": described(strategies, strategies.__all__),
        "Drop-ins for torch": [(f"dropin.{name}", text) for name, text in described(dropin, dropin.__all__)],
        "Markers": [tuple(text.split(":\n", 1)) for text in marker_help.MARKERS],
        "Fixtures": [(name, getattr(fixtures, name).__doc__) for name in FIXTURES if name not in FIXTURES_OWN_FUNCTIONS]
        + given,
        "Classes": described(pytest_mlnumerics, [name for name, x in public.items() if inspect.isclass(x)]),
        "Hooks": described(hookspecs, [name for name in vars(hookspecs) if name.startswith("pytest_")]),
    }


def as_markdown(paragraph):
    heading, _, rest = paragraph.partition("\n")
    if paragraph.startswith("    "):
        return f"```py\n{textwrap.dedent(paragraph)}\n```"
    if heading in ("Args:", "Attributes:", "Raises:"):
        items = (" ".join(item.split()).partition(": ") for item in re.split(r"\n(?=    \S)", rest))
        column = {"Args:": "parameter", "Attributes:": "attribute", "Raises:": "raises"}[heading]
        return "\n".join([f"| {column} | |", "|---|---|", *(f"| `{name}` | {text} |" for name, _, text in items)])
    return f"**Returns:** {' '.join(rest.split())}" if heading == "Returns:" else paragraph


def option_rows():
    parser = pytest.Parser(_ispytest=True)
    options.pytest_addoption(parser)
    flags = [(option.names()[0], option.attrs()["help"]) for option in parser.getgroup("mlnumerics").options]
    settings = [(name, entry[0]) for name, entry in parser._inidict.items()]
    return "\n".join(["| option or ini setting | |", "|---|---|", *(f"| `{a}` | {b} |" for a, b in flags + settings)])


def page():
    parts = [HEAD]
    for section, members in entries().items():
        parts.append(f"## {section}")
        for called, docstring in members:
            lines = textwrap.fill(called, 80, subsequent_indent="    ", break_on_hyphens=False)
            parts += [f"### {called.partition('(')[0]}", *[f"```py\n{lines}\n```"] * ("(" in called)]
            parts += map(as_markdown, inspect.cleandoc(docstring).split("\n\n"))
    return "\n\n".join([*parts, "## Options", option_rows()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

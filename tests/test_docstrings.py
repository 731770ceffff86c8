import inspect
import pydoc
import re

import pytest
import write_api

import pytest_mlnumerics
from pytest_mlnumerics.plugin import fixtures

ENTRIES = [(section, *member) for section, members in write_api.entries().items() for member in members]


@pytest.mark.parametrize(
    ("section", "called", "docstring"), ENTRIES, ids=[f"{x[0]}-{x[1].partition('(')[0]}" for x in ENTRIES]
)
def test_each_has_an_example_and_every_parameter(section, called, docstring):
    text = inspect.cleandoc(docstring)
    example = text.split("\n\n")[1]
    assert example.startswith("    ") and example.strip()
    compile(inspect.cleandoc(f"\n{example}") + "\ndef test_it(): ..." * (section == "Markers"), called, "exec")
    parameters = re.findall(r"[( ](\*{0,2}\w+)(?=[=,)])", called)
    described = re.findall(r"^    (\*{0,2}\w+): ", text.partition("\nRaises:")[0], re.M)
    assert described[: len(parameters)] == parameters and len(described) <= len(parameters) + (section == "Classes")


def test_no_public_name_or_fixture_lacks_an_entry():
    listed = {called.partition("(")[0] for _, called, _ in ENTRIES}
    assert set(pytest_mlnumerics.__all__) - listed == {"strategies"}
    own = [name for name, x in vars(fixtures).items() if inspect.isfunction(x) and x.__module__ == fixtures.__name__]
    assert {name for name in own if not name.startswith(("_", "pytest_"))} == set(write_api.FIXTURES)


def test_the_reference_is_up_to_date():
    assert write_api.PAGE.read_text(encoding="utf-8") == write_api.page(), "run scripts/write_api.py"


def test_help_and_completion_show_everything():
    text = pydoc.render_doc(pytest_mlnumerics, renderer=pydoc.plaintext)
    assert set(pytest_mlnumerics.__all__) <= set(dir(pytest_mlnumerics))
    assert "check_reference(f:" in text and "reference_in: The framework" in text
    assert "memory_gb: The least" in pydoc.render_doc(pytest_mlnumerics.requires_cuda, renderer=pydoc.plaintext)

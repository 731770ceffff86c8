"""A template that only a rare failure uses must not be the thing that breaks in that failure."""

import importlib
import pkgutil
import re
import string
from pathlib import Path

import pytest

import pytest_mlnumerics
from pytest_mlnumerics._core.messages import Wording
from pytest_mlnumerics._report import text, words
from pytest_mlnumerics._report.words.common import Title

for module in pkgutil.iter_modules(words.__path__):
    importlib.import_module(f"{words.__name__}.{module.name}")
SOURCE = "\n".join(file.read_text(encoding="utf-8") for file in Path(pytest_mlnumerics.__file__).parent.rglob("*.py"))


@pytest.mark.parametrize("wording", Wording.__subclasses__(), ids=lambda wording: wording.__name__)
def test_each_template_is_used_is_distinct_and_has_known_formats(wording):
    for name, template in wording.__members__.items():
        assert template.name == name  # two members with one text would be one topic
        assert re.search(rf"\b{wording.__name__}\.{name}\b", SOURCE), f"{template} is never used"
        for _, _, format_spec, _ in string.Formatter().parse(template.value):
            if format_spec and format_spec not in text._FORMATS and not re.fullmatch(r"first \d+", format_spec):
                format(1 if format_spec.endswith("x") else 1.0, format_spec.format(digits=9))


def test_a_users_text_stays_text():
    assert text.word(Title.WITH_MESSAGE(title="check", message="{0} {x!r}")) == "check ({0} {x!r})"

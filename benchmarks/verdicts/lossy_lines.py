"""Whether a failure of precision names the source line at which the loss was planted."""

import inspect
import re
from functools import partial

import torch

from pytest_mlnumerics import check_reference

from ..harness.cases import case, failure_report
from ..subjects.lossy_lines import CASES

NAMED, OTHER, NONE, PASSES = "that line", "another line", "no line", "passes"


def planted_line(source):
    lines, first = inspect.getsourcelines(source)
    return first + next(index for index, line in enumerate(lines) if line.rstrip().endswith("# lossy"))


def named_line(f, source, args):
    report = failure_report(partial(check_reference, partial(f, args[0].dtype), partial(f, torch.float32), args))
    if not report:
        return PASSES
    if named := re.search(r"Rounding at lossy_lines.py:(\d+) loses most", report):
        return NAMED if int(named[1]) == planted_line(source) else OTHER
    return NONE


def declare(f, source, draw):
    for dtype in torch.bfloat16, torch.float16:
        case(dtype, expected=NAMED, check=partial(named_line, f, source, [x.to(dtype) for x in draw()]))


def groups():
    return {(f.__name__,): partial(declare, f, source, draw) for f, source, draw in CASES}


def tables(outcomes):
    verdicts, kinds = [outcome.verdict for outcome in outcomes], (NAMED, OTHER, NONE, PASSES)
    header = ["planted losses", "the report names that line", "another line", "no line", "the check passes"]
    return {"lossy lines": [header, [len(verdicts), *map(verdicts.count, kinds)]]}

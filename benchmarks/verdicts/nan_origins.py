"""Where a NaN or an infinity began: check_finite beside torch's detect_anomaly and jax_debug_nans.

A peer is right if its message, its warnings or the innermost line of its traceback in the function's file is the line
that is marked as the origin.
"""

import inspect
import re
import traceback
import warnings
from functools import partial
from pathlib import Path

import jax
import torch

from pytest_mlnumerics import check_finite

from ..harness.cases import case, failure_report
from ..harness.tables import count_of, grouped, verdicts
from ..subjects import nan_functions

FILE = nan_functions.__file__
LOCATED, NOT_LOCATED = "located", "not located"
PEER = "debug mode"
PEER_TITLES = {"torch": "`detect_anomaly`", "jax": "`jax_debug_nans` with `jax_debug_infs`"}


def right_line(function):
    lines, first = inspect.getsourcelines(inspect.unwrap(function))
    return first + next(number for number, line in enumerate(lines) if line.rstrip().endswith("# origin"))


def our_verdict(function, x):
    report = failure_report(partial(check_finite, function, x))
    named = re.search(rf"began at: {Path(FILE).name}:(\d+)", report)
    return LOCATED if named and int(named[1]) == right_line(function) else NOT_LOCATED


def run_in_debug_mode(framework, function, x):
    if framework == "torch":
        with torch.autograd.detect_anomaly():
            function(x.clone().requires_grad_()).sum().backward()
    else:
        with jax.debug_nans(), jax.debug_infs():
            jax.grad(lambda x: function(x).sum())(x)


def peers_lines(framework, function, x):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            run_in_debug_mode(framework, function, x)
        except Exception as error:
            in_traceback = [
                frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == FILE
            ]
            lines = set(in_traceback[-1:])
            for message in (error, *(warning.message for warning in caught)):
                mentioned = re.findall(rf'{Path(FILE).name}(?:", line |:)(\d+)', str(message))
                lines.update(map(int, mentioned[-1:]))
            return lines
    return set()


def peers_verdict(framework, function, x):
    return LOCATED if right_line(function) in peers_lines(framework, function, x) else NOT_LOCATED


def declare(framework, function, x):
    peers = {PEER: partial(peers_verdict, framework, function, x)}
    case(x.dtype, expected=LOCATED, check=partial(our_verdict, function, x), peers=peers)


def groups():
    return {
        (framework, function.__name__): partial(declare, framework, function, x)
        for framework, function, x in nan_functions.FUNCTIONS
    }


def tables(outcomes):
    table = [["framework", "`check_finite` names the line", "peer", "names the line"]]
    for framework, own in grouped(outcomes, lambda outcome: outcome.group[0]).items():
        ours, theirs = (count_of(LOCATED, verdicts(own, LOCATED, peer)) for peer in (None, PEER))
        table.append([framework, ours, PEER_TITLES[framework], theirs])
    return {"NaN origins": table}

"""`check_resume`."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..._backends import output_trees
from ..._core.arguments import checked_int
from ..._core.dtypes import largest_finite, widen
from ..._core.findings import Finding, Stop, inconclusive, wrong
from ..._core.results import CheckResult
from ..._core.trees import render
from ..._judge.policy import make_policy
from ..._report.conclusion import checking, conclude
from ..._report.words.training import Resume
from ..._run.leaves import Leaf
from .state_of_runs import are_same, copied, disturb_generators, global_generators, rewinder, state_of

MOST_INTERRUPTIONS = 8
# Where unbroken runs differ, this many more are made, and a resumed one may be this many times as far off.
REPEATS, FACTOR = 4, 4
# Runs that differ by this share of what the steps change are no longer told apart from a lost state.
MOST_NOISE = 0.01

Outputs = dict[str, Any]


def check_resume(
    start: Callable[[], Any],
    step: Callable[[Any], tuple[Any, Any]],
    save: Callable[[Any, Path], object],
    load: Callable[[Path], Any],
    *,
    steps: int = 8,
    err_msg: str = "",
) -> CheckResult:
    """Check that a run which is saved and loaded after any step goes on as the unbroken one does.

        check_resume(Trainer, Trainer.step, Trainer.save, Trainer.load)

    Between saving and loading, the global generators are disturbed, as in a new process.

    Args:
        start: Builds a run.
        step: Takes a run, and returns `(run, output)`. Only the outputs are compared, so return all that matters.
        save: Called as `save(run, folder)`, with an empty folder.
        load: Takes that folder, and returns a run.
        steps: How many steps a run takes. At most 8 of them are interrupted.
        err_msg: Text for the first line of a failure.

    Returns:
        The interruptions that were tried.

    Raises:
        AssertionError: If a resumed run gives other outputs.
        InconclusiveCheck: If the steps change no output, or unbroken runs differ by more than rounding.
    """
    __tracebackhide__ = True
    for name, function in {"start": start, "step": step, "save": save, "load": load}.items():
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {type(function).__name__}")
    policy = make_policy("check_resume", err_msg=err_msg)
    training = _Training(start, step, save, load, checked_int("steps", steps, 2), rewinder())
    try:
        with checking(policy) as report:
            expected = list(training.outputs())
            if all(not _differing(outputs, expected[0], {}) for outputs in expected):
                raise Stop(inconclusive(Resume.NOTHING_CHANGES()))
            noise = _noise(training, expected)
            for stop in np.unique(np.linspace(1, steps - 1, MOST_INTERRUPTIONS).round().astype(int)).tolist():
                for number, outputs in enumerate(training.outputs(stop), 1):
                    if names := _differing(outputs, expected[number - 1], noise):
                        raise Stop(_failure(training, stop, number, names))
                report.checked.append(Resume.INTERRUPTION(stop=stop))
            return conclude(policy, report)
    finally:
        training.rewind()


@dataclass(frozen=True)
class _Training:
    start: Callable[[], Any]
    step: Callable[[Any], Any]
    save: Callable[[Any, Path], object]
    load: Callable[[Path], Any]
    steps: int
    rewind: Callable[[], None]

    def outputs(self, stop: int | None = None, watch: Callable[[Any], None] = lambda _: None) -> Iterator[Outputs]:
        """Those of each step. `watch` gets the run when it has started, has been saved, and has been loaded."""
        __tracebackhide__ = True
        self.rewind()
        watch(run := self.start())
        with tempfile.TemporaryDirectory(prefix="mlnumerics-resume-") as folder:  # a loaded run may still read it
            for number in range(1, self.steps + 1):
                returned = self.step(run)
                if not isinstance(returned, tuple | list) or len(returned) != 2:
                    raise TypeError(f"step must return (run, output), not {type(returned).__name__}")
                run, output = returned
                leaves = ((f"output{render(path)}", leaf) for path, leaf in output_trees.leaves(output))
                yield {name: copied(name, leaf) for name, leaf in leaves}
                if number == stop:
                    self.save(run, Path(folder))
                    watch(run)
                    del run, returned
                    disturb_generators(number)
                    if (run := self.load(Path(folder))) is None:
                        raise TypeError("load must return the run, not None")
                    watch(run)


def _differing(actual: Outputs, expected: Outputs, noise: dict[str, float]) -> list[str]:
    names = [name for name in actual | expected if not are_same(actual.get(name), expected.get(name))]
    return [name for name in names if not _distance(actual.get(name), expected.get(name)) < FACTOR * noise.get(name, 0)]


def _distance(first: Any, second: Any) -> float:
    """It is infinite unless both are floats of one shape."""
    are_leaves = isinstance(first, Leaf) and isinstance(second, Leaf)
    if not are_leaves or first.shape != second.shape or not first.dtype.inexact:
        return np.inf
    left, right = widen(first.values), widen(second.values)
    distances = np.where((left == right) | (np.isnan(left) & np.isnan(right)), 0, np.abs(left - right))
    return float(np.nan_to_num(distances, nan=np.inf, posinf=np.inf).max(initial=0))


def _noise(training: _Training, expected: list[Outputs]) -> dict[str, float]:
    """By output, how far unbroken runs are apart."""
    __tracebackhide__ = True
    noise: dict[str, float] = {}
    for _ in range(1 + REPEATS):
        for outputs, first in zip(training.outputs(), expected, strict=True):
            for name in _differing(outputs, first, {}):
                noise[name] = max(noise.get(name, 0), _distance(outputs.get(name), first.get(name)))
        if not noise:
            break
    for name, distance in noise.items():
        changes = np.array([_distance(outputs.get(name), expected[0].get(name)) for outputs in expected])
        if not FACTOR * distance <= MOST_NOISE * largest_finite(changes):
            raise Stop(inconclusive(Resume.NOT_REPEATABLE(name=name)))
    return noise


def _failure(training: _Training, stop: int, number: int, names: list[str]) -> Finding:
    """It repeats the interruption, to compare the run that was saved with the one that was loaded."""
    __tracebackhide__ = True
    states: list[tuple[dict[str, Any], dict[str, Any]]] = []
    for _ in training.outputs(stop, lambda run: states.append((state_of(run), global_generators()))):
        if len(states) == 3:
            break
    (_, at_first), (saved, when_saved), (loaded, when_loaded) = states
    lost = [name for name, state in when_saved.items() if state not in (at_first.get(name), when_loaded.get(name))]
    lost += [name for name in saved if name not in loaded or not are_same(saved[name], loaded[name])]
    lost.sort(key=lambda name: "._" in name)  # private attributes follow from the others
    cause = Resume.NOT_RESTORED(names=lost) if lost else Resume.LOOKS_RESTORED()
    return wrong(Resume.DIFFERS(stop=stop, step=number, names=names), cause)

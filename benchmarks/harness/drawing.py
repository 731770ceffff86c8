"""Draws the same Hypothesis examples in every run."""

import hypothesis
from hypothesis.internal.conjecture import providers


def ignore_constants_in_source_files():
    """Hypothesis also draws the numbers that it finds in imported source files, so any edit would change the cases."""
    no_constants = providers._local_constants
    providers._get_local_constants = lambda: no_constants


def examples(strategy, count, seed):
    drawn = []
    for_each_example(drawn.append, strategy, count, seed)
    return drawn


def for_each_example(function, strategy, count, seed):
    """Call it inside Hypothesis, as a user's test is called."""

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def test(example):
        function(example)

    test()

import textwrap

import pytest

HEAD = """
import time, unittest
import pytest, torch
from hypothesis import Phase, given, settings, strategies as st
from pytest_mlnumerics import check_grads
from pytest_mlnumerics.strategies import tensors

def wrong(x):
    return x * x.detach()

def unresolvable(x):
    assert x.dtype == torch.bfloat16
    return (1e6 + x.sin()) * x.max().sign().item()  # which no replay can follow
"""
STYLES = """
@pytest.mark.gradcheck
def test_returned():
    return F, (torch.ones(3),)

@pytest.mark.gradcheck(order=2)
def test_fixture(gradcheck):
    assert gradcheck(F, torch.ones(3)).order == 2
    assert check_grads(F, torch.ones(3), order=1).order == 1

@pytest.mark.gradcheck
@pytest.mark.parametrize("size", [1, 2])
@settings(max_examples=3, phases=[Phase.generate])
@given(data=st.data())
def test_given(size, data):
    return F, data.draw(tensors((size,)))

@pytest.mark.gradcheck(modes=["rev"])
class TestCase(unittest.TestCase):
    def test_returned(self):
        return F, [torch.ones(3)]

    @settings(max_examples=3, phases=[Phase.generate])
    @given(tensors((2,)))
    def test_given(self, x):
        return F, (x,)

def test_unmarked():
    assert False
"""


@pytest.mark.parametrize(("function", "outcome"), [("torch.sin", "passed"), ("wrong", "failed")])
def test_every_style_both_ways(run, function, outcome):
    result = run(f"{HEAD}\nF = {function}\n{STYLES}", "-m", "gradcheck", "-W", "error")
    result.assert_outcomes(**{outcome: 6}, deselected=1)
    assert ("with respect to args[0] is wrong" in result.stdout.str()) == (outcome == "failed")


def test_under_xdist(run):
    run(f"{HEAD}\nF = torch.sin\n{STYLES}", "-m", "gradcheck", "-n", "1").assert_outcomes(passed=6)


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("def test_it(): pass", "*checked nothing*"),
        ("@given(st.booleans())\ndef test_it(flag): pass", "*checked nothing*"),
        ("class TestIt(unittest.TestCase):\n def test_it(self): pass", "*checked nothing*"),
        (
            "class TestIt(unittest.IsolatedAsyncioTestCase):\n async def test_it(self): return wrong, torch.ones(1)",
            "*an async test must call it*",
        ),
        ("def test_it(): return torch.ones(2)", "*must return (f, args)*"),
    ],
)
def test_a_marked_test_that_checks_nothing_fails(run, test, message):
    result = run(f"{HEAD}\n@pytest.mark.gradcheck\n{test}", "-W", "ignore::DeprecationWarning")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([message])


@pytest.mark.parametrize(("inconclusive", "outcome"), [(1, "passed"), (3, "failed"), (4, "failed")])
def test_inconclusive_examples_are_counted(run, inconclusive, outcome):
    test = f"""
        @pytest.mark.gradcheck(modes="rev")
        @given(st.integers(0, 3))
        def test_it(k):
            return unresolvable if k < {inconclusive} else torch.sin, torch.ones(2).bfloat16()
    """
    result = run(HEAD + textwrap.dedent(test))
    result.assert_outcomes(**{outcome: 1})
    result.stdout.fnmatch_lines([f"*test_it: {inconclusive} of 4 examples were inconclusive"])
    assert ("InconclusiveCheck" in result.stdout.str()) == (outcome == "failed")


def test_a_slow_example_trips_only_a_deadline_that_was_asked_for(run):
    tests = """
        few = settings(max_examples=1, phases=[Phase.generate])

        @few
        @given(tensors((1,)))
        def test_our_strategy(x):
            time.sleep(0.3)

        @few
        @given(k=st.just(1))
        def test_our_check(assert_close, k):
            time.sleep(0.3)
            assert_close(k, k)

        @few
        @given(st.just(1))
        def test_not_ours(k):
            time.sleep(0.3)

        @settings(few, deadline=200)
        @given(tensors((1,)))
        def test_asked_for(x):
            time.sleep(0.3)
    """
    result = run(HEAD + textwrap.dedent(tests))
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(["FAILED *test_not_ours*Deadl*", "FAILED *test_asked_for*Deadl*"])


def test_the_markers_options_reach_hand_written_rules(run):
    tests = """
        from pytest_mlnumerics import check_jvp, check_vjp

        def vjp(x):
            return x.sin(), lambda g: (1.01 * g * x.cos(),)

        def jvp(primals, tangents):
            return primals[0].sin(), 1.01 * tangents[0] * primals[0].cos()

        both = pytest.mark.parametrize(("check", "rule"), [(check_vjp, vjp), (check_jvp, jvp)])

        @both
        @pytest.mark.gradcheck(rtol=0.05)
        def test_loose(check, rule):
            check(torch.sin, rule, (torch.rand(4),))

        @both
        @pytest.mark.gradcheck
        def test_plain(check, rule):
            check(torch.sin, rule, (torch.rand(4),))
    """
    result = run(HEAD + textwrap.dedent(tests))
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.no_fnmatch_line("FAILED *test_loose*")

import functools
import mimetypes
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

from benchmarks.subjects import rank_steps
from pytest_mlnumerics import check_contract, check_reference, on_ranks

CALLS = []


def worker_ids():
    return on_ranks(lambda: torch.tensor([os.getpid()]), join=0)().tolist()


def are_gone(ids):
    def is_running(pid):
        return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 10
    while any(map(is_running, ids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(is_running, ids))


def test_uneven_shards_are_split_and_joined_by_a_tree():
    def step(x, w):
        return {"rows": x * w, "more": (rank_steps.summed(x.sum()), len(w))}

    x, w = torch.arange(10.0).view(5, 2), torch.tensor([1.0, 2])
    found = on_ranks(step, split=(0, None), join={"rows": 0, "more": None})(x, w)
    assert torch.equal(found["rows"], x * w) and found["more"] == (45, 2)


def test_ranks_that_must_agree_are_named():
    with pytest.raises(AssertionError, match=r"output\['b'\] on rank 1 differs from that on rank 0"):
        on_ranks(lambda: {"a": torch.ones(2), "b": torch.full((2,), dist.get_rank())})()


@pytest.mark.parametrize(
    ("name", "fault", "report"),
    [
        ("DDP", "a mean of means", r"output\['3.bias'\] .* WRONG"),
        ("FSDP2", None, None),
        (
            "a vocabulary-parallel loss",
            "one rank's offset off by one",
            r"output\[1\] is wrong only in the part from rank 1",
        ),
    ],
)
def test_sharded_steps_against_one_device(name, fault, report):
    case = rank_steps.cases(2)[name]

    def check(fault):
        f = on_ranks(functools.partial(case.step, fault), split=case.split, join=case.join)
        check_reference(f, case.reference, rank_steps.arguments(case, torch.bfloat16), grads=False)

    check(None)
    if fault:
        with pytest.raises(AssertionError, match=report):
            check(fault)


def test_each_call_starts_from_the_callers_state_in_the_same_workers(monkeypatch):
    def state():
        CALLS.append(0)
        product = torch.ones(2, 2, dtype=torch.float32) @ torch.ones(2, 2, dtype=torch.float32)
        draws = torch.rand(()).item(), np.random.rand(), random.random()
        return (
            draws,
            str(product.dtype),
            str(torch.get_default_dtype()),
            torch.is_grad_enabled(),
            os.getenv("COLOUR"),
            len(CALLS),
        )

    def litter():
        torch.set_default_dtype(torch.float16), torch.set_grad_enabled(False), torch.set_autocast_enabled("cpu", True)
        os.environ["COLOUR"] = "red"
        CALLS.append(0)

    def both():
        found = []
        for f in (on_ranks(state), state):
            torch.manual_seed(1), np.random.seed(2), random.seed(3), CALLS.clear()
            found.append((f(), torch.rand(()).item()))
        return found

    before = worker_ids()
    on_ranks(litter)()
    remote, local = both()
    assert remote == local
    monkeypatch.setenv("COLOUR", "green")
    with torch.no_grad(), torch.autocast("cpu"):
        remote, local = both()
    assert remote == local and remote[0][1:] == ("torch.bfloat16", "torch.float32", False, "green", 1)
    assert worker_ids() == before


def test_output_and_warnings_come_back(capsys):
    def noisy():
        print("from", dist.get_rank())
        warnings.warn("careful", RuntimeWarning, stacklevel=1)

    with pytest.warns(RuntimeWarning, match="careful"):
        on_ranks(noisy)()
    assert "[rank 1] from 1" in capsys.readouterr().out


def test_workers_listen_on_loopback_alone():
    listening = [x for pid in worker_ids() for x in psutil.Process(pid).net_connections() if x.status == "LISTEN"]
    assert listening and {x.laddr.ip for x in listening} <= {"127.0.0.1", "::1"}


class Picky(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")


@pytest.mark.parametrize("error", [ValueError("bad shape"), Picky(code=3), KeyError("k")], ids=repr)
def test_an_exception_on_every_rank_keeps_its_type_and_the_workers(error):
    kind, text = type(error), error.args[0]

    def failing():
        raise kind(code=3) if kind is Picky else kind(text)

    before = worker_ids()
    with pytest.raises(kind, match=text) as caught:
        on_ranks(failing)()
    assert re.search("(?s)on ranks 0, 1 of 2.*in failing", f"{caught.value}{caught.value.__cause__}")
    assert worker_ids() == before


def raising():
    if dist.get_rank():
        raise ZeroDivisionError("only here")
    dist.barrier()


def crashing():
    if dist.get_rank():
        os.kill(os.getpid(), signal.SIGSEGV)
    dist.barrier()


def hanging():
    if dist.get_rank():
        time.sleep(100)
    dist.barrier()


@pytest.mark.parametrize(
    ("f", "timeout", "kind", "message"),
    [
        (raising, 60, ZeroDivisionError, "(?s)on rank 1 of 2: only here.*in raising"),
        (crashing, 60, RuntimeError, r"rank 1 of 2 crashed with exit status -11 \(SIGSEGV\), at .* in crashing"),
        (hanging, 1, TimeoutError, r"rank 0 is at .*:\d+, in hanging\n  rank 1 is at .*:\d+, in hanging"),
    ],
)
def test_after_a_fault_no_process_is_left_and_the_next_call_works(f, timeout, kind, message):
    before = worker_ids()
    with pytest.raises(kind, match=message):
        on_ranks(f, timeout=timeout)()
    assert are_gone(before) and len(worker_ids()) == 2


def test_a_collective_that_one_rank_left_open_does_not_reach_the_next_call():
    def stray():
        if dist.get_rank():
            dist.all_reduce(torch.full((1,), 100.0), async_op=True)

    on_ranks(stray)()
    assert on_ranks(rank_steps.summed)(torch.ones(1)) == 2


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_an_interrupted_or_killed_caller(sent, tmp_path):
    program = """if True:
        import os, time
        from pytest_mlnumerics import on_ranks
        print(on_ranks(os.getpid, 1)(), flush=True)
        on_ranks(time.sleep, 1)(100)
    """
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "env": os.environ | {"TMPDIR": str(tmp_path)}}
    with subprocess.Popen([sys.executable, "-c", program], **options) as caller:
        worker = int(caller.stdout.readline())
        caller.send_signal(sent)
    assert are_gone([worker]) and not list(tmp_path.glob("mlnumerics-*"))


def test_what_cannot_be_sent_is_named():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"args\[1\] cannot be sent"):
        on_ranks(print)(1, lock)
    with pytest.raises(TypeError, match="'lock', which <lambda> uses, cannot be sent"):
        on_ranks(lambda: lock.locked())()
    with pytest.raises(TypeError, match="the result cannot be sent back"):
        on_ranks(threading.Lock)()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 0}, "at least 1"),
        ({"split": (0, 0)}, "split has 2 entries"),
        ({"split": 2}, r"split=2 is no axis of args\[0\]"),
        ({"split": 0, "join": 1}, "join=1 is no axis"),
        ({"join": {"y": 0}}, r"join names output\['y'\]"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        on_ranks(torch.neg, **options)(torch.ones(3))


def test_a_failure_outranks_an_earlier_skip():
    def step():
        if dist.get_rank():
            pytest.skip("rank 0 checks")
        time.sleep(1)
        raise KeyError("late")

    with pytest.raises(KeyError, match="late"):
        on_ranks(step)()


def test_a_skip_frees_the_ranks_that_wait_for_it():
    with pytest.raises(pytest.skip.Exception, match="not here"):
        on_ranks(lambda: pytest.skip("not here") if dist.get_rank() else dist.barrier(), timeout=20)()


def test_patches_and_the_environment_reach_the_ranks_and_end_with_the_test(monkeypatch):
    def seen():
        return getattr(rank_steps, "FUSED", None), mimetypes.encodings_map.get(".mine"), os.environ.get("LORA_RANK")

    monkeypatch.setattr(rank_steps, "FUSED", True, raising=False)
    monkeypatch.setenv("LORA_RANK", "8")
    monkeypatch.setitem(mimetypes.encodings_map, ".mine", "mine")
    assert on_ranks(seen)() == (True, "mine", "8")
    monkeypatch.undo()
    on_ranks(lambda: monkeypatch.setattr(rank_steps, "FUSED", False, raising=False))()
    assert on_ranks(seen)() == (None, None, None)


def test_the_callers_warning_filters_act_on_the_ranks():
    def raises():
        try:
            warnings.warn("old", FutureWarning, stacklevel=1)
        except FutureWarning:
            return True
        return False

    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        assert on_ranks(raises)()
        warnings.filterwarnings("ignore", module=re.escape(__name__))
        assert not on_ranks(raises)()


@pytest.mark.parametrize("split", [None, 0])
def test_a_parameter_arrives_with_its_gradient(split):
    weight = torch.nn.Parameter(torch.ones(4))
    weight.grad = torch.arange(4.0)
    assert on_ranks(lambda w: w.grad, split=split, join=split)(weight).tolist() == [0, 1, 2, 3]


def test_a_function_may_name_torchs_operators_and_switches():
    assert on_ranks(lambda x: torch.ops.aten.neg(x) * torch.backends.cudnn.enabled)(torch.ones(())) == -1
    assert on_ranks(torch.ops.aten.neg.default)(torch.ones(())) == -1


def test_stages_return_their_own_keys():
    def stage():
        return {"stages": {dist.get_rank(): torch.ones(2)}, "both": torch.ones(1)}

    joined = on_ranks(stage, join=0)()
    assert (list(joined["stages"]), joined["both"].shape) == ([0, 1], (2,))
    with pytest.raises(AssertionError, match="pass join="):
        on_ranks(stage)()


def test_each_rank_can_have_its_own_random_state():
    def draws():
        return torch.tensor([[torch.rand(()), np.random.rand(), random.random()]])

    def seeded(f):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        return f()

    apart = on_ranks(draws, join=0, same_seed=False)
    first, second = seeded(apart)
    assert first.equal(seeded(draws)[0])
    assert (first != second).all()
    assert second.equal(seeded(apart)[1])


def test_a_check_through_the_ranks_lists_only_what_it_saw():
    doubled = on_ranks(lambda x: 2 * x)
    assert check_contract(doubled, torch.ones(3, 2), grads=False).checked == ("repeat",)
    with pytest.raises(ValueError, match="their own copies"):
        check_reference(doubled, doubled, torch.ones(3), mutates=0, grads=False)

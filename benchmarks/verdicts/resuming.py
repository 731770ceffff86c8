"""`check_resume` on runs that forget one thing each, beside a comparison of the weights after loading."""

import tempfile
from functools import partial
from pathlib import Path

import torch

from pytest_mlnumerics import check_resume

from ..harness.cases import PASS, case, expected_for
from ..harness.tables import false_alarms, false_passes
from ..subjects import trainers

PEER = "`torch.testing.assert_close` on the loaded model's `state_dict()`"
FORMATS = {
    "torch.save": (trainers.with_torch_save, trainers.FAULTS),
    "safetensors": (trainers.with_safetensors, trainers.FAULTS),
    "orbax": (trainers.with_orbax, ("optimizer", "key")),
}


def by_hand(start, step, save, load):
    run = step(step(start())[0])[0]
    with tempfile.TemporaryDirectory() as folder:
        save(run, Path(folder))
        torch.testing.assert_close(load(Path(folder)).model.state_dict(), run.model.state_dict())


def declare(name):
    functions_for, faults = FORMATS[name]
    for fault in None, *faults:
        functions = functions_for(fault)
        peers = None if name == "orbax" else {PEER: partial(by_hand, *functions)}
        case(fault or "right", expected=expected_for(fault), check=partial(check_resume, *functions), peers=peers)


def check_trainer(**arguments):
    runs = []

    def start(checkpoint=None):
        while runs:
            runs.pop().close()
        runs.append(trainers.SteppedTrainer(checkpoint, **arguments))
        return runs[-1]

    try:
        kind = trainers.SteppedTrainer
        check_resume(start, kind.step, kind.save, lambda folder: start(str(next(folder.iterdir()))), steps=6)
    finally:
        runs.pop().close()


def declare_trainer():
    case("defaults", expected=PASS, check=check_trainer)
    case("ignore_data_skip", expected=expected_for(True), check=partial(check_trainer, ignore_data_skip=True))


def groups():
    return {(name,): partial(declare, name) for name in FORMATS} | {("transformers",): declare_trainer}


def tables(outcomes):
    return {
        "resuming": [
            ["", "false alarms", "faults that pass"],
            ["`check_resume`", false_alarms(outcomes), false_passes(outcomes)],
            [PEER, false_alarms(outcomes, PEER), false_passes(outcomes, PEER)],
        ]
    }

"""Strict equality of nested objects: an optimizer's state, and gradients after top-k compression."""

import io

import numpy as np
import pytest
from hypothesis import given

from pytest_mlnumerics import objects_are_equal
from pytest_mlnumerics.strategies import operands

torch = pytest.importorskip("torch")


def test_a_checkpoint_in_numpy():
    saved = {"step": 3, "weights": [np.ones(2, np.float32)]}
    assert objects_are_equal({"step": 3, "weights": [np.ones(2, np.float32)]}, saved)
    assert not objects_are_equal({"step": 3, "weights": [np.ones(2, np.float64)]}, saved)


def test_an_optimizer_survives_a_save_and_load():
    model = torch.nn.Linear(4, 2)
    trained, restored = (torch.optim.Adam(model.parameters()) for _ in range(2))
    model(torch.randn(8, 4)).square().mean().backward()
    trained.step()

    torch.save(trained.state_dict(), file := io.BytesIO())
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert objects_are_equal(restored.state_dict(), trained.state_dict(), raise_exception=True)

    restored.step()
    with pytest.raises(AssertionError, match=r"\['state'\]\[0\]\['exp_avg'\]"):
        objects_are_equal(restored.state_dict(), trained.state_dict(), raise_exception=True)


def compress(signal, k):
    """The k strongest frequencies, or None if none are kept."""
    if k == 0:
        return None
    spectrum = torch.fft.fft(signal)
    kept = spectrum.abs().topk(k).indices
    return torch.zeros_like(spectrum).scatter(-1, kept, spectrum.gather(-1, kept))


def expand(spectrum):
    return None if spectrum is None else torch.fft.ifft(spectrum)


@given(operands("rows n", "complex64", dims={"n": (1, 64)}, min_value=1, max_value=2))
def test_keeping_every_frequency_is_a_round_trip(drawn):
    (signal,) = drawn
    restored = {k: expand(compress(signal, k)) for k in (0, signal.shape[-1])}
    assert objects_are_equal(restored, {0: None, signal.shape[-1]: signal}, raise_exception=True)


def test_top_k_keeps_the_strongest_tones():
    tones = torch.fft.ifft(torch.eye(32, dtype=torch.complex64))
    strong = 5 * tones[3] + 2j * tones[10]
    assert objects_are_equal(expand(compress(strong + 0.1 * tones[20], 2)), strong, raise_exception=True)
    assert not objects_are_equal(expand(compress(strong, 1)), strong)
    assert not objects_are_equal(expand(compress(strong, 0)), strong)

"""The models of the benchmark, on short sequences."""

import pytest
import torch

from benchmarks.subjects.sequence_models import FAULTS, RIGHT, VOCABULARY, WIDTH, WINDOW, Decoder
from pytest_mlnumerics import InconclusiveCheck, check_causal, check_incremental, check_packing, check_padding

# What the report of each fault must say. That at one block's boundary needs a long sequence, and has its own test.
REPORTS = {
    ("causal", "a mask off by one"): r"(?s)position 0 depends on position 1\n.*blocks.1.mixer.*only a little ahead",
    ("causal", "a mask applied after the softmax"): "(?s)position 0 depends.*after the softmax",
    ("causal", "a statistic over time"): r"(?s)blocks.1 \(Block\), in its own code.*over time",
    ("causal", "a centred convolution"): r"first wrong layer: blocks.1.mixer \(Convolution\)",
    ("causal", "a leak in the backward pass alone"): "position 0 depends on position 1, in the backward pass alone",
    ("causal", "a window one too wide"): "(?s)which is 23 earlier, with a window of 23.*off by one",
    ("incremental", "a rotary offset forgotten"): "(?s)position 1, the first of the second chunk.*blocks.1.mixer",
    ("incremental", "a top-left causal mask on a chunk"): "only in chunks of several positions",
    ("incremental", "a ring buffer that wraps wrongly"): "(?s)first wrong at position 12.*Is 12 the length of a window",
    ("padding", "a mean over the padded length"): "(?s)output is wrong .row 0, with.*over the padded length",
    ("padding", "NaN gradients from rows that are all padding"): "(?s)not finite.*began at.*sees? no key",
    ("padding", "one padded key"): "(?s)depends on the padding at position.*only on the left",
    ("padding", "positions that count padding"): "(?s)first wrong layer: places.*only on the left",
    (
        "packing",
        "a boundary off by one",
    ): r"position 0 of sequence \d depends on position \d+ of sequence \d .offsets 0, 9, 10,",
    ("packing", "positions that do not restart"): "(?s)first wrong at position 0 of sequence 1.*restart",
}
CASES = [(check, fault) for check in FAULTS for fault in FAULTS[check] if "block's boundary" not in fault]


def run(check, kind, fault, dtype, takes_ids):
    length = 32 if kind in ("window", "FFT") else 16
    x = torch.randint(VOCABULARY, (2, length)) if takes_ids else torch.randn(2, length, WIDTH).to(dtype)
    model = Decoder(kind, fault).to(dtype)
    if check == "causal":
        return check_causal(model, x, window=2 * WINDOW - 1 if kind == "window" else None)
    if check == "incremental":
        return check_incremental(model.step, model, x)
    return check_padding(model.padded, x) if check == "padding" else check_packing(model.packed, x)


@pytest.mark.parametrize("check", RIGHT)
@pytest.mark.parametrize(("kind", "takes_ids"), [("fused attention", True), ("experts", False)])
def test_right_models_pass_in_bfloat16(check, kind, takes_ids):
    result = run(check, kind, None, torch.bfloat16, takes_ids)
    assert result.checked == (("output",) if check == "incremental" else ("output", "gradients"))
    assert not result.skipped


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("takes_ids", [True, False])
def test_an_fft_is_causal_up_to_rounding(dtype, takes_ids):
    assert "gradients" in run("causal", "FFT", None, dtype, takes_ids).checked


@pytest.mark.parametrize(("check", "fault"), CASES)
def test_each_fault_fails_with_its_place_and_cause(check, fault):
    with pytest.raises(AssertionError, match=REPORTS.get((check, fault), f"check_{check}: ")) as caught:
        run(check, FAULTS[check][fault], fault, torch.bfloat16, takes_ids=len(fault) % 2)
    assert not isinstance(caught.value, InconclusiveCheck)


@pytest.mark.parametrize("position", [37, 64, 126])
def test_one_leaked_key_at_any_position_fails_in_a_kernel_for_bfloat16_alone(position):
    allowed = torch.ones(128, 128).tril().bool()

    def kernel(x):
        assert x.dtype == torch.bfloat16
        return x + torch.nn.functional.scaled_dot_product_attention(x / 4, x.roll(1, -1), x, allowed)

    x = torch.randn(1, 128, 8).bfloat16()
    assert "a run in float32" in check_causal(kernel, x).skipped
    allowed[position, position + 1] = True
    with pytest.raises(AssertionError, match=f"(?s)position {position} depends on position {position + 1}.*boundary"):
        check_causal(kernel, x)

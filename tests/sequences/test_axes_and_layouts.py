"""Where the positions of the arguments and of the outputs lie."""

import pytest
import torch
import torch.nn.functional as F

from pytest_mlnumerics import InconclusiveCheck, check_causal, check_incremental, check_packing, check_padding


def attend(x, allowed=None):
    return F.scaled_dot_product_attention(x, x, x, allowed)


def causal(x, window=10**6):
    return attend(x, torch.ones(x.shape[-2], x.shape[-2], dtype=torch.bool).tril().triu(1 - window))


def packed(x, offsets):
    segment = torch.bucketize(torch.arange(x.shape[1]), offsets, right=True)
    return attend(x, segment[:, None] == segment)


@pytest.mark.parametrize(
    "check",
    [
        lambda x: check_causal(attend, x),
        lambda x: check_padding(lambda x, mask: attend(x), x),
        lambda x: check_packing(lambda x, offsets: attend(x), x),
        lambda x: check_incremental(lambda state, x: (state, attend(x)), attend, x),
    ],
)
def test_heads_that_are_taken_for_positions(check):
    with pytest.raises(InconclusiveCheck, match="pass axis=2"):
        check(torch.randn(2, 4, 6, 3))


def test_positions_that_come_first():
    with pytest.raises(InconclusiveCheck, match="pass axis=0"):
        check_causal(lambda x: attend(x.transpose(0, 1)).transpose(0, 1), torch.randn(6, 3, 4))


def test_the_result_says_if_no_position_sees_another():
    x = torch.randn(2, 6, 3)
    assert "sees another" in check_causal(lambda x: x.softmax(-1), x).skipped["how positions see each other"]
    assert not check_causal(lambda x: F.pad(x, (0, 0, 4, -4)), x).skipped


FORMS = {
    "rows and positions flattened": lambda y: y.flatten(0, 1),
    "positions and rows flattened": lambda y: y.transpose(0, 1).flatten(0, 1),
    "positions and features flattened": lambda y: y.flatten(1),
    "features and positions flattened": lambda y: y.mT.flatten(1),
    "all flattened": lambda y: y.flatten(),
    "positions first": lambda y: y.transpose(0, 1),
    "positions last": lambda y: y.mT,
    "heads among the rows": lambda y: y.unflatten(-1, (2, -1)).transpose(1, 2).flatten(0, 1),
    "of a fixed length": lambda y: F.pad(y, (0, 0, 0, 6 - y.shape[1])),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_an_output_of_another_form_is_checked(form):
    x = torch.randn(2, 6, 6)

    def beside_a_right_output(f):
        return lambda x, *more: (x.tanh(), form(f(x, *more)))

    for check, right, wrong in [
        (check_causal, causal, lambda x: causal(x) + 0.1 * x.roll(-1, 1)),
        (check_padding, lambda x, mask: attend(x, mask[:, None]), lambda x, mask: attend(x)),
        (check_packing, packed, lambda x, offsets: attend(x)),
    ]:
        assert "output[1]" in check(beside_a_right_output(right), x, grads=False).checked
        with pytest.raises(AssertionError, match="depends on"):
            check(beside_a_right_output(wrong), x, grads=False)


def test_a_map_of_attention_weights_is_causal_or_not():
    def weights(x, diagonal):
        return x, (x @ x.mT).exp().tril(diagonal)

    assert "output[1]" in check_causal(weights, torch.rand(2, 9, 3), kwargs={"diagonal": 0}).checked
    with pytest.raises(AssertionError, match="depends on"):
        check_causal(weights, torch.rand(2, 9, 3), kwargs={"diagonal": 1})


def test_a_fixed_length_whose_positions_cannot_be_found_does_not_pass():
    with pytest.raises(InconclusiveCheck, match="may or may not be positions"):
        check_causal(lambda x: (x.cumsum(1), x.mean(1, keepdim=True).expand(-1, 6, -1)), torch.randn(2, 6, 3))


def test_an_output_whose_size_follows_the_length_in_another_way_does_not_pass():
    with pytest.raises(InconclusiveCheck, match=r"output\[1\] of shape"):
        check_causal(lambda x: (x.cumsum(1), x[:, 1:]), torch.randn(2, 6, 3))


def test_a_final_state_whose_rows_are_on_axis_1():
    def f(x, mask, masks):
        return x.tanh(), torch.stack([(x * (mask[..., None] if masks else 1)).sum(1)] * 3)

    assert "output[1]" in check_padding(f, torch.randn(2, 6, 3), kwargs={"masks": True}).checked
    with pytest.raises(AssertionError, match="depends on the padding"):
        check_padding(f, torch.randn(2, 6, 3), kwargs={"masks": False})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_window_reaches_as_far_as_is_stated(dtype):
    x = torch.randn(2, 16, 4).to(dtype)
    check_causal(lambda x: causal(x, 6), x, window=6)
    check_causal(lambda x: torch.cat([causal(chunk) for chunk in x.split(4, 1)], 1), x, window=4)
    for window in 5, 2:
        with pytest.raises(AssertionError, match=f"pass window={window}"):
            check_causal(lambda x, window=window: causal(x, window), x, window=6)


@pytest.mark.parametrize(("shape", "axis", "position"), [((1, 512, 1), 1, 346), ((70, 1), 0, 52)])
def test_every_cut_is_tried_up_to_512_positions(shape, axis, position):
    def f(x, leak):
        return x.cumsum(axis) + leak * x.roll(-1, axis) * (torch.arange(x.shape[axis]) == position)[:, None]

    assert not check_causal(f, torch.randn(shape), axis=axis, kwargs={"leak": 0}).skipped
    with pytest.raises(AssertionError, match=f"position {position} depends on position {position + 1}"):
        check_causal(f, torch.randn(shape), axis=axis, kwargs={"leak": 1})


def test_an_argument_with_rows_alone():
    def decode(source, target, mask, masks=True):
        return F.scaled_dot_product_attention(target, source, source, mask[:, None] if masks else None)

    def decode_packed(source, target, offsets, shift=0):
        owner = torch.bucketize(torch.arange(source.shape[1]), offsets, right=True) - 1
        mask = owner == torch.arange(len(target)).roll(shift)[:, None]
        return decode(source.expand(len(target), -1, -1), target, mask)

    args, axes = (torch.randn(2, 6, 4), torch.randn(2, 5, 4)), {"axis": (1, None), "batch_axis": 0}
    assert "gradients" in check_padding(decode, args, **axes).checked
    assert "gradients" in check_packing(decode_packed, args, **axes).checked
    with pytest.raises(AssertionError, match="depends on the padding"):
        check_padding(decode, args, kwargs={"masks": False}, **axes)
    with pytest.raises(AssertionError, match="depends on position"):
        check_packing(decode_packed, args, kwargs={"shift": 1}, **axes)
    with pytest.raises(ValueError, match=r"args\[1\] has 5 rows"):
        check_padding(decode, args, axis=(1, None), batch_axis=1)


def test_a_shortcut_for_equal_lengths():
    def shortcut(x, offsets):
        return attend(x) if len(offsets.diff().unique()) == 1 else packed(x, offsets)

    def without_padding(x, mask):
        return attend(x - x.mean(0) + x[:1]) if mask.all() else attend(x, mask[:, None])

    with pytest.raises(AssertionError, match="depends on position"):
        check_packing(shortcut, torch.randn(2, 6, 3))
    with pytest.raises(AssertionError, match="these are equal"):
        check_padding(without_padding, torch.randn(2, 6, 3))

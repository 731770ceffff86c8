"""What the error model knows of single operators, by their names in torch and in JAX."""

from __future__ import annotations

import enum
import functools
import re


class Family(enum.Enum):
    MOVES = enum.auto()  # it only selects, copies, compares or counts values, and so never rounds
    ORDERS = enum.auto()  # the same, and its integer results say which values it chose
    POINTWISE = enum.auto()  # it rounds each result once
    MULTIPLIES = enum.auto()  # a sum of products, whose operands tensor cores take in 16 bits
    SUMS = enum.auto()  # any other operator, whose terms may cancel in a float32 accumulator


_NAMES = {
    Family.MOVES: (
        r"clone|cat|stack|flip|roll|repeat|tril|triu|index|index_select|embedding|gather|take|masked_select|where"
        r"|masked_fill|masked_scatter|index_copy|index_fill|constant_pad_nd|(reflection|replication)_pad\dd|im2col"
        r"|(slice|select|diagonal|as_strided)_(backward|scatter)|diag_embed|.*_copy(?<!_to_copy)|pixel_(un)?shuffle"
        r"|_?upsample_nearest(_exact)?\dd|amax|amin|aminmax|maximum|minimum|neg|relu|threshold_backward|zero"
        r"|(new_)?(zeros|ones|empty)(_like|_strided)?|histc|histogram(dd)?|_?unique.*"
        # JAX
        r"|broadcast_in_dim|reshape|transpose|squeeze|(dynamic_(update_)?)?slice|pad|concatenate|split|rev|select_n"
        r"|reduce(_window)?_(max|min)|stop_gradient|device_put|pvary|pbroadcast|all_gather|all_to_all|ppermute"
        r"|real|imag|conj|complex|name|sharding_constraint|optimization_barrier|tile|eq|ne|lt|le|gt|ge|is_finite"
    ),
    Family.ORDERS: r"(arg|cum|nan)?(max|min|sort|top_?k|kthvalue|median)|.*max_pool\dd(_with_indices)?",
    Family.POINTWISE: (
        r"_to_copy|copy|fill|(new_)?full(_like)?|scalar_tensor|arange|linspace|_?index_put(_impl)?|scatter|_foreach_.*"
        r"|native_dropout(_backward)?|gelu(_backward)?|glu(_backward)?|hard(swish|sigmoid|tanh)(_backward)?"
        # JAX
        r"|add(_any)?|sub|mul|div|rem|(integer_)?pow|square|r?sqrt|cbrt|exp(2|m1)?|log(1p|istic)?|erf(c|_inv)?|abs"
        r"|a?(sin|cos|tan)h?|atan2|(l|di)gamma|convert_element_type|reduce_precision|clamp|floor|ceil|round|sign|iota"
    ),
    Family.MULTIPLIES: (
        r"(add|badd|_grouped_|_scaled_)?(b?mm|mv)|_addmm_activation|v?dot|dot_general|ragged_dot(_general)?"
        r"|_?convolution(_backward)?|conv_general_dilated"
    ),
}

# A fused kernel leaves an error in these that their one rounding does not show. `torch/fused.py` has the reasons.
ADDITIONS = ("add", "sub", "rsub")
SOFTMAXES = ("_softmax", "_safe_softmax", "_log_softmax")
SOFTMAX_BACKWARD = "_softmax_backward_data"
SATURATING = (*SOFTMAXES[:2], "sigmoid", "sigmoid_", "logistic", "tanh", "tanh_")
GELUS = ("gelu", "gelu_backward")
NORM_BACKWARD = re.compile(r".*norm_backward")
FUSED_ATTENTION = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn|fused)_attention.*")

# These read a float's bits, or hand bytes to their backward pass, and so mean nothing in another dtype.
UNREPLAYABLE = re.compile(
    r"nextafter|bitcast_convert_type|.*_rnn(_layer)?(_backward)?|_lstm_mps|lstm_mps_backward"
    r"|_(flash|efficient|cudnn)_attention_(forward|backward)"
)


@functools.cache
def family_of(name: str) -> Family | None:
    """None for an operator that the table does not name."""
    name = name.removesuffix("_")
    return next((family for family, names in _NAMES.items() if re.fullmatch(names, name)), None)

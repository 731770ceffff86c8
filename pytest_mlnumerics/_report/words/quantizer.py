"""What `check_quantizer` says."""

from ..._core.messages import Wording


class Rule(Wording):
    """Each rule that a quantiser must keep, worded as its breach."""

    FINITE_SCALE = "a scale or a zero point is not finite"
    NOT_ERASED = "a scale is zero, so its block is lost"
    LARGE_ENOUGH = "a scale is too small for its block, whose largest elements are clipped"
    SMALL_ENOUGH = "a scale is too large for its block, which leaves levels unused"
    CENTRED = "a zero point clips one end of its block, and leaves room at the other"
    FINITE_VALUE = "a value is not finite"
    A_LEVEL = "a value is no level of the format"
    ROUNDED = "a value is the wrong level"
    EVEN = "a tie is not rounded to the even level"


class Quantizing(Wording):
    BREACH = "{rule}, for {input} ({count:,} of {size:,} elements)"
    BLOCK = "block {block}: scale {scale:.6g}"
    BLOCK_WITH_ZERO_POINT = "block {block}: scale {scale:.6g}, zero point {zero_point:g}"
    ELEMENT = "element {element}: x is {x:.6g}, or {target:.6g} on levels from {low:g} to {high:g}"
    LEVEL = "{level:g}"
    VALUE = "the value is {value:g}, and the right level is {levels:or}"
    VALUE_FOR_SCALE = "the value is {value:g}, and the right level for this scale is {levels:or}"
    LIKELY_CAUSE = "likely cause: {cause}"

    BIASED = "the rounding is biased, for random values"
    MEAN_ERROR = (
        "over {count:,.0f} elements the mean error is {mean:+.3f} steps{sign}{quarter}; chance explains {limit:.3f}"
    )
    BIASED_ELEMENT = "element {element} is rounded up in {count} of {calls} calls, and not in {expected:percent}"
    NO_EXACT_TIE = "no scale was a power of two, so no tie was exact; use 'nearest'"
    TOO_FEW = "{count:,} elements would not show a bias of {bias:.2f} steps. Pass a larger x, or one in float32"


class Among(Wording):
    """The elements over which a mean error is taken."""

    ALL = ""
    NEGATIVE = " for negative values"
    POSITIVE = " for positive values"
    AWAY_FROM_ZERO = " away from zero"
    QUARTER = " in quarter {number} of a step"


class Cause(Wording):
    ZERO_BLOCK = "a block of zeros gives 0 / 0. Put a floor under its maximum"
    SHIFTED_SCALES = "the scales are shifted by one block"
    TRANSPOSED_SCALES = "the scales are transposed; they must be in row-major order"
    OTHER_ZERO_POINT = "the zero point that is returned is off by one from the one that was used"
    ZERO_POINT = "the zero point is off by one, or is clamped in a block that does not reach zero"
    SCALE_FOR_FN = "the scale is for float8_e4m3fn, whose top level is 448. This format's is 240"
    SIGNED_MAXIMUM = "the maximum is taken with its sign, or over only a part of the block"
    PARTIAL_MAXIMUM = (
        "the maximum is taken over only a part of the block, or divided by more than the top level. If the scale is"
        " searched for, pass scales='searched'"
    )
    LARGE_SCALE = (
        "the scale is for another top level, is from a larger block than block= says, has a high floor, or is returned"
        " as its reciprocal. If it is searched for, pass scales='searched'"
    )
    HIGH_FLOOR = "the block's maximum is under a floor, or its scale underflows"
    SAME_SCALES = "the scales are the same for other inputs. Are they kept from the first call?"
    OVERFLOW = "the cast overflows. Clamp to the format's range before it"
    CODES = "the values are codes or indices, or of another format. Return the levels that they stand for"
    TIES = "ties go away from zero or upward. If that is meant, pass rounding='nearest'"
    WRAPS = "the cast wraps around. Clamp to the format's range before it"
    TRUNCATES = "the values are truncated, not rounded"
    OTHER_SCALE = "the values were computed with another scale than the one returned, or in a narrower dtype than x's"
    UNEVEN_NOISE = "the noise is not uniform over a whole step"
    NO_NOISE = "each call has the same noise, or none. A JAX quantiser must split its key for each call"

"""What `check_grads`, `check_jvp` and `check_vjp` say."""

from ..._core.messages import Wording

MODE_NAMES = {"fwd": "forward", "rev": "reverse"}


class Derivative(Wording):
    """A derivative that is wrong."""

    IN_MODE = "in {mode:mode} mode"
    NAMED_MODE = "{mode:mode} mode"
    WITH_ORDER = "{problem}, in {mode:mode} mode ({modes:of}), at order {order}"

    WRONG = "the derivative with respect to {names:first 4} is wrong"
    NAN = "the derivative with respect to {name} is NaN"
    AT_ELEMENT = "worst element: {name} = {value:.9g}"
    ALONG = "no single element stands out; measured along {direction}"
    OF_OUTPUT = "derivative of: {name}"
    OF_SUM = "derivative of: a weighted sum over {names:first 4}"
    ANALYTIC = "analytic:      {value:.{digits}g}"
    NUMERIC = "numeric:       {value:.{digits}g}, to within {error:.2g}, from differences in {dtype}"
    NUMERIC_AT_KINK = (
        "numeric:       between {low:.9g} and {high:.9g} (a kink), to within {error:.2g}, from differences in {dtype}"
    )
    COARSE_RULE = "verdict:       the formula fits, but not its precision: the rule rounds more coarsely than {dtype}"
    WRONG_OR_OVERFLOW = "verdict:       the formula is wrong, or it overflows in {dtype}"
    WRONG_FORMULA = "verdict:       the formula is wrong"
    GIVES_ZERO = "verdict:       the formula is wrong; it gives zero, so something may be detached or left out"
    GIVES_MULTIPLE = "verdict:       the formula is wrong; here it gives {ratio:.{digits}g} times the true value"
    NEAR_KINK = "The arguments lie on a kink; this was found at values near them."
    NEAR_STATIONARY_POINT = "The derivative is zero at the arguments themselves; this was found at values near them."
    AT_TIES = "measured with equal elements moving together; a tie may split its gradient, but not lose or double it"

    IMPRECISE = "the derivative with respect to {names:first 4} is wrong in {dtype}"
    BOTH_PRECISIONS = (
        "in {dtype}: {worst.actual:.9g}\n"
        "in {wide}: {worst.expected:.9g}, which finite differences confirm\n"
        "allowed: {worst.allowed:.3g}, for a random {vector}"
    )
    PRECISION_IS_LOST = (
        "verdict: the formula is right in {wide}, but its precision is lost in {dtype}; look for a narrow accumulator,"
        " an overflow, or code that only this dtype runs"
    )
    WITHIN_TF32 = "the derivative is wrong in float32, and within TF32's rounding"

    OUTPUT_IS_LOST = "{name} is {value:.9g}, but {wide_value:.9g} in {wide}"
    OUT_OF_RANGE = "verdict: the precision is lost; something overflows or underflows in {dtype}"
    OUTPUT_IS_NAN = "{name} is NaN, so it has no derivative"
    OUTPUT_CHANGES = "{key} changes when the function is differentiated"
    BOTH_OUTPUTS = "differentiated: {differentiated:.9g}\ncalled plainly: {plain:.9g}"
    OTHER_PATH = "verdict: a custom rule, a path for gradients or the first call returns another value"
    RULE_OUTPUT = "the rule's own output is not f's\n{comparison:comparison}"
    RULE_LACKS = "{rule} gives no derivative for {name}"

    NO_RULE = "the function does not support {mode:mode} mode ({mode!r})"
    ERROR = "{error:error}"
    ONLY_FORWARD = 'If forward mode alone is meant, pass modes="fwd".'
    USE_CHECK_VJP = "For NumPy code and its hand-written gradient, use check_vjp."
    DETACHED = "{names:first 4} has no gradient. If that is meant, pick the others with outputs=."
    MAYBE_DETACHED = "An output may be detached. If that is meant, pick the others with outputs=."
    SYMMETRIC = (
        "{name} is symmetric. If f reads one triangle, as cholesky and eigh do, its gradient holds only for symmetric"
        " changes: check lambda a: f((a + a.mT.conj()) / 2)."
    )


class Direction(Wording):
    """Along which finite differences are taken."""

    RANDOM = "a random direction"
    GRADIENT_SIGNS = "the signs of the gradient"
    RADIAL = "the argument itself"
    UNIFORM = "all elements together"
    TIES = "a direction that keeps ties"


class Undecided(Wording):
    """Why finite differences cannot tell."""

    NAN_ARGUMENT = "{name} is NaN; pass arguments without NaN."
    INFINITE_ARGUMENTS = "every argument is infinite; pass finite ones."
    INFINITE_OUTPUT = "{name} is infinite; use arguments whose results fit in {dtype}."
    INFINITE_SLOPE = "the derivative is infinite at {name} = {value:.9g}; move the argument off the edge of the domain."
    OVERFLOW = "the derivative for {name} overflows; use smaller values."
    NOISE = (
        "finite differences in {dtype} cannot resolve the derivative for {name}: their noise is as large as the signal."
        " Arguments nearer to 1 and away from jumps, or outputs that are not summed, would help, as would fixing any"
        " randomness that does not come from the global generators."
    )
    NEEDS_FLOAT64 = "Let the function accept float64, or use check_reference."

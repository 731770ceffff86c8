"""What any check may say."""

from ..._core.keys import Kind
from ..._core.messages import Wording

NAME_OF_KIND = {
    Kind.OUTPUT: "{}",
    Kind.WRITTEN: "{} after the call",
    Kind.CHANGE: "the change of {}",
    Kind.GRADIENT: "gradient of {}",
    Kind.TANGENT: "tangent of {}",
    Kind.ARGUMENT: "{}",
    Kind.COTANGENT: "the incoming gradient for {}",
}


class Title(Wording):
    PLAIN = "{check}"
    WITH_MESSAGE = "{title} ({message})"
    ON_DEVICE = "{title} on {device}"
    AUTOCAST = "check_autocast to {dtype}"
    UNALIASED = "{title}, with aliased arguments as separate arrays"


class Frame(Wording):
    """The parts that hold a report together."""

    WRONG = "{title}: {problem}"
    INCONCLUSIVE = "{title} is inconclusive: {problem}"
    WITH_REASON = "{reason}, {problem}"
    RESULT_WITH_REASON = "{key}, {reason}"
    OF_RESULT = "{key}: {problem}"
    BEGAN_AT = "began at: {origin}"
    LEFT_OUT = "Left out: {part}, as {why}."
    INDENTED = "{notes:indented}"


class Difference(Wording):
    """How two results differ."""

    NOT_CLOSE = "{key} changes: {measurement:summary}"
    BITS = "{count:,} of {size:,} elements of {key} change, first {index} from {old} to {new}"
    DTYPE_OR_SHAPE = "{key} is {dtype} {shape}, not {expected_dtype} {expected_shape}"
    WRONG_RESULTS = "{count} of {total} results are wrong"
    TABLE = "{findings:table}"
    IN_DETAIL = "{findings:in detail}"
    DETAILS = "{measurement:details}"
    REMARKS = "{measurement:remarks}"
    WORST_ELEMENT = "worst element: {name}, one of {worst.among:,} in {size:,} that miss"
    WORST_VALUE = (
        "the {key} has {worst.actual:.9g} in place of {worst.expected:.9g}, where {worst.allowed:.3g} is allowed"
    )


class Remark(Wording):
    """On a result as a whole."""

    RMS = "RMS error: {error:percent}"
    RMS_BESIDE_BASELINE = "RMS error: {error:percent}, where the reference in {dtype} has {other:percent}"
    RMS_BESIDE_SAMPLES = "RMS error: {error:percent}, where rounding at random gives {other:percent}"
    SHOULD_BE_ZERO = "The result should be zero, or next to it."
    GAIN = "As a whole it is {gain:.7g} times the reference; rounding explains {limit:.2g}."
    BIAS = "Its errors are biased {direction}: their mean is {mean:.2g}; chance explains {limit:.2g}."


class Doubt(Wording):
    """The ways in which a comparison is inconclusive."""

    UNREACHED_PARAMETERS = (
        "the function closes over a model's parameters, so their gradients were not checked. Give the module itself as"
        " the function or in args, or bind its variables with module.bind or jax.tree_util.Partial. To leave them out,"
        " name the gradients that you want in wrt="
    )
    SHARED_BIAS = (
        "f and the reference are equally far from the float64 result in this dtype, and rounding does not explain that."
        " The reference behaves differently here (a default eps, random draws, a stalled sum, an underflow): fix that,"
        " or pass rtol and atol"
    )
    ILL_CONDITIONED = (
        "the result is ill-conditioned: rounding is so large that a result which is 20% wrong could pass. Upcast in the"
        " reference where a good kernel would, use arguments at which less saturates or cancels, or pass rtol and atol"
    )
    NARROW_ROUNDING = (
        "f is less precise than the reference, as if it rounded to {dtype} where the reference does not."
        ' If that is meant, pass precision="{dtype}"'
    )
    NOT_REPEATABLE = (
        "the reference gives other results each time, so that nothing can be measured against it."
        " Draw its random numbers from a seed, or pass them in as an argument"
    )
    NOTHING_TO_COMPARE = (
        "every result of the reference is zero or not finite, so a function that computes nothing would pass."
        " Use other arguments"
    )
    TAIL = (
        "f differs only in a tail, where the result is tiny, and by no more than the rounding of the larger results at"
        " smaller arguments. Many kernels lose those digits. Use smaller arguments or, if the tail must be exact, pass"
        " rtol and atol=0"
    )
    TIE = (
        "f differs only where values tie or lie exactly on a kink, and any choice there is a convention."
        " Use distinct, nonzero values, or leave the result out with outputs= or wrt="
    )
    UNDEFINED = "the reference's gradient is NaN; use other arguments"


class Question(Wording):
    """Which of the two a result has failed."""

    FORMULA = "The formula is wrong: {how}, {key:with article} differs by up to {size:.2g} of an element."
    REPLAYED = "replayed in float64"
    RUN_IN = "run in {dtype}"
    FORMULA_RTOL = "If f is meant to approximate, pass formula_rtol={rtol:.1g}. Now it is {now:.2g}."
    ROUNDS_ANYWAY = 'If f rounds to {dtype} inside whatever its arguments are, pass precision="{dtype}".'
    PRECISION = "The formula is right, but precision is lost: {loss}."
    EITHER = "The formula could not be checked on its own, so either it is wrong or precision is lost: {loss}."
    MULTIPLE = "{error} of {key:with article} is {multiple:.3g} times {whose}"
    EXACT = "{error} of {key:with article} is over its limit, and {whose} is zero"
    OF_THE_REFERENCE = "the reference's"
    OF_THE_OTHER_RUN = "the other run's"
    LINE = "Rounding at {line} loses most."


NAME_OF_ERROR = {"rms": "the RMS error", "largest": "the largest error", "row": "the error in one row"}


class Checked(Wording):
    FORMULA_IN_FLOAT32 = "the formula, in float32"


class Hint(Wording):
    PRECISION = 'Rounding to {dtype} inside f would explain this: if that is meant, pass precision="{dtype}".'
    TF32 = 'TF32 would explain this: if f may use it, pass precision="tf32", and else mark the test tf32(False).'
    QUANTISED = (
        "The error looks like that of quantisation. If f quantises, no tolerance tells that from a fault:"
        " docs/quantization.md shows how to test it exactly."
    )


class Backward(Wording):
    """A backward pass, and the forms in which autograd may hand it the incoming gradient."""

    MALFORMED = "the {key} has dtype {dtype} and shape {shape}, where {expected_dtype} and {expected_shape} belong"
    OUTPUT_CHANGES = "{before:described} changes when the function is differentiated, to {after:described}"
    OUTPUT_IS_LOST = "{before:described} changes when the function is differentiated, to missing"
    WHEN_DIFFERENTIATED = "when differentiated"

    STRIDED = "a strided cotangent (layout {layout!r})"
    UNUSED_OUTPUTS = "no incoming gradient for {names:first 3}"
    SECOND_PASS = "a second backward pass"
    FOR_FORM = "for {form}"
    RAISES = "the backward pass raises for {form}: {error:error}"
    CHANGES = "the {key} changes for {form}"
    ADVICE_FOR_STRIDED = "Call .contiguous() on the incoming gradient."
    ADVICE_FOR_UNUSED = "With set_materialize_grads(False), a backward pass gets None for an output that is not used."
    ADVICE_FOR_SECOND = "Does it overwrite what the forward pass saved? If that is meant, use check_reference."


class NoGradients(Wording):
    """Why a function has no gradients to check."""

    NO_INPUTS = "args hold nothing to differentiate"
    NO_AUTODIFF = "only torch and JAX differentiate"
    NOT_DIFFERENTIABLE = "{who} is not differentiable ({error:error})"
    DETACHED = "no output of {who} has a gradient"
    REQUIRED = "grads=True, but {why}"


class Finite(Wording):
    NOT_FINITE = "{key:with article} has {counts:and} of {size:,} elements, first at {index}"
    NANS = "{count:,} NaN"
    INFINITIES = "{count:,} infinite"
    MORE = "{count} more results are not finite"

"""The parts that a check may leave out, and why. They become the keys and the values of a result's `skipped`."""

from ..._core.messages import Wording


class Part(Wording):
    GRADIENTS = "gradients"
    CAPTURED_PARAMETERS = "a captured module's parameters"
    SAMPLES = "some samples of the rounding"
    FORMULA = "the formula on its own"
    ZEROS = "any value but zero"

    FLOAT64_REFERENCE = "the float64 reference"
    REFERENCE_IN_GIVEN_DTYPES = "the reference in the given dtypes"
    QUANTISED_PARAMETERS = "some parameters"
    WRITE = "a write to {name}"
    DEVICE = "device {device}"

    PYTHON_FLOATS = "Python floats"
    MODE = "{modes:of}"
    FLOAT64_DIFFERENCES = "differences in float64"
    PRECISION = "the precision in {dtype}"
    SECOND_PASS = "a second backward pass"

    BACKWARD_PASS = "the backward pass"
    CLAUSE = "{clause}"
    OF_CLAUSE = "{clause}: {part}"
    SECOND_BACKWARD = "repeat: a second backward pass"
    OTHER_VALUES = "repeat: calls on other values"
    LARGER_VALUES = "repeat: a call on larger values"
    OTHER_ROW_COUNT = "batch: another number of rows"

    FLOAT32_RUN = "a run in float32"
    POOLED_OUTPUTS = "pooled outputs"
    SOME_OUTPUTS = "some outputs"
    MIXING = "how positions see each other"
    SOME_CUTS = "some cuts between past and future"

    SCALES = "whether the scales suit other inputs"
    SHORT_BLOCK = "a last block that is short"
    TRANSFORM = "{transform}"


class Why(Wording):
    NO_GRADIENTS = "{why}; pass grads=False if that is meant"
    CAPTURED_MODULE = (
        "the function reaches a {module} by itself; to widen and check them, give it as the function (with kwargs= and"
        " outputs=) or in args"
    )
    SAMPLE_RAISES = "the function raises for values near the given ones ({error:error})"
    SAMPLE_CHANGES_SHAPE = "{key} has another shape, or is missing, for values near the given ones"
    FORMULA_IS_OUT_OF_REACH = (
        "a kernel computes out of sight, and not in float32, so the formula was checked only at the precision of"
        " {dtype}; let it follow its arguments' dtype, and smaller faults will show"
    )
    NOTHING_TO_COMPARE = "every result of the reference is empty, zero or not finite"
    RAISES = "{error:error}"
    UNAVAILABLE = "{problem}"

    NO_FLOAT64 = "it does not run in float64 ({why}), so its run in {instead} stands in; remove its casts"
    GIVEN_DTYPES = "the given dtypes"
    DRAWS_FOLLOW_DTYPE = "its random draws depend on the dtype"
    NEEDS_UPCAST = "it does not support them ({error:error}); upcast inside the reference"
    QUANTISED = "quantised weights have no gradient ({names:first 3}); pass grads=False if none matters"
    ONE_SIDE_WRITES = "only {who} makes it; name the argument in mutates= to compare it"
    WRITES_WHEN_DIFFERENTIATED = "f makes it only when it is differentiated, and the caller's values are then lost"

    FLOATS_ARE_SETTINGS = "the function cannot take them as arrays ({error:error})"
    NO_RULE = "{error:error}; name the others in modes="
    NOT_WIDENED = "f does not support it ({why}); check_reference is sharper then"
    OTHER_SHAPES = "its outputs have other shapes"
    DIFFERS_WHEN_WIDE = "the function itself differs in {dtype}, as with a default eps or dropout; fix those"
    ILL_CONDITIONED = "the {key} is ill-conditioned (RMS error: {error:percent}); use arguments at which less cancels"

    UNSUPPORTED = "f does not support it ({error:error}); if that is meant, nothing needs to change"
    ACCEPT_WITH_SKIP = "{why}; name the clause in skip= to accept that"
    IN_SKIP = "it is in skip"
    NO_BATCH_AXIS = "no batch_axis was given"
    NO_LARGE_OFFSETS = "large_offsets is off"
    GUARD_IS_BLIND = "the guard cannot see {framework}'s allocations"
    GUARD_MISSED_SOME = "the guard checked what it saw, but {gap}"
    UNREAD = "the reference has no gradient for {names:first 3}"
    ON_RANKS = "the ranks work on copies in their own processes; run the check in a test with the ranks marker"
    NO_LAYOUTS = "{framework} arrays have no layouts"
    IMMUTABLE = "{framework} arrays cannot be written"
    NO_ROOM = "the device has no room for 2^32 elements ({error:error})"
    NO_TWO_ELEMENTS = "no tensor has two elements"
    HIDDEN_DRAWS = (
        "results change when {layouts}, but so may its random draws. To tell, pass its seed as an integer argument, or"
        " switch the draws off"
    )
    REPEATS_TIE = "its repeated elements tie, and the function picks others; that is right"
    LACKS_BATCH_AXIS = "it lacks the axis; select the others with outputs="
    NO_BATCHED_OUTPUT = "no output has the axis"
    DRAWS_FOLLOW_ROWS = "the random draws follow it; switch dropout off"

    NO_FLOAT32 = (
        "f does not support it ({error:error}); let it follow its arguments' dtype, and smaller faults will show"
    )
    NO_POSITIONS = "{names:first 3}: no positions; select with outputs="
    NO_POSITION_SEES_ANOTHER = "none on axis {axis} sees another, so nothing could leak; is that the right axis?"
    TOO_MANY_CUTS = "{tried} of {total} were tried, block boundaries first; use at most 512 positions to try all"

    INTERPRETED = "torch.compile cannot take a kernel that runs under Triton's interpreter"
    NOT_COMPILED = "nothing was compiled: the compiler is switched off, or finds no graph in f"
    NOTHING_TO_BATCH = "args hold no array"

    FIXED_SCALES = "they are fixed, so only your x can show it; use a realistic one"
    NO_SHORT_BLOCK = "the quantiser does not support shape {shape} ({error:error}); pad it if you need that"


# A result's `skipped` has these too, but the end of a run does not: nothing that the user could do would add the part.
NOTHING_TO_DO = frozenset(
    {
        Why.NO_LAYOUTS,
        Why.IMMUTABLE,
        Why.GUARD_IS_BLIND,
        Why.REPEATS_TIE,
        Why.UNSUPPORTED,
        Why.UNREAD,
        Why.FLOATS_ARE_SETTINGS,
        Why.SAMPLE_CHANGES_SHAPE,
        Why.INTERPRETED,
        Why.NOTHING_TO_BATCH,
    }
)

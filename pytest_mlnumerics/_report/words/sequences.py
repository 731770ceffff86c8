"""What `check_causal`, `check_incremental`, `check_padding` and `check_packing` say."""

from ..._core.messages import Wording


class Place(Wording):
    """The headline of a failure."""

    IN_BACKWARD_PASS = "{place}, in the backward pass alone"
    POSITION = "position {position}"
    SEES_FUTURE = "position {position} depends on position {seen}"
    SEES_OTHER_ROW = "position {position} depends on position {seen} of another row"
    SEES_PAST_WINDOW = (
        "position {position} depends on position {seen}, which is {distance} earlier, with a window of {window}"
    )
    SEES_PADDING = "{result} depends on the padding at position {seen} {row}"
    SEES_OTHER_SEQUENCE = (
        "{result} of sequence {row} depends on position {seen} of sequence {other_row} (offsets {offsets:first 9})"
    )
    WINDOW_IS_SHORT = "no position depends on one that is over {distance} earlier, with a window of {window}"
    OTHER_SHAPE = "{key} has shape {shape} at each position, not {expected}"

    AFTER_CHUNKS = "{key} is wrong after chunks of {sizes:first 6}"
    IN_CHUNK = "first wrong at position {position}, in {chunk:chunk} (chunks of {sizes:first 6})"
    AT_CHUNK_START = "first wrong at position {position}, the first of {chunk:chunk} (chunks of {sizes:first 6})"
    AFTER_REWIND = "with rewinds, {place}"

    PADDED = "{place} {row}"
    PACKED = "{place} (offsets {offsets:first 9})"
    ROW = "(row {row}, with {real} of {length} positions real, padded on the {side})"
    LENGTHS = "(lengths {lengths:first 8}, padded on the {side})"
    OFFSETS = "(offsets {offsets:first 9})"
    SIDE = "(padded on the {side})"
    WRONG = "the {key} is wrong"
    NOT_FINITE = "the {key} is not finite"
    POOLED = "{key} is wrong"
    POOLED_SEQUENCE = "{key} is wrong for sequence {row}"
    FIRST_WRONG = "first wrong at position {position}"
    FIRST_WRONG_OF_SEQUENCE = "first wrong at position {position} of sequence {row}"


class Loss(Wording):
    """The headline of a failure of a loss."""

    MIXES = "the gradient of the loss {key} at one sequence depends on the values of another {arrangement}"
    NO_SUM = "the loss {key} is no sum over the sequences, nor a root or an exponential of one {arrangement}"
    SEES_PADDING = "the loss {key} depends on the padding {arrangement}"
    GRADIENT_SEES_PADDING = "the gradient of the loss {key} at real positions depends on the padding {arrangement}"
    NOT_FINITE = "the loss {key} is not finite {arrangement}"


class Evidence(Wording):
    WORST = "at worst, {value} ({dtype})"
    WORST_WHEN_WIDENED = "at worst, {value} ({dtype}, with the arguments widened)"
    GRADIENT_IS_NOT_ZERO = "the {key} is up to {largest:.3g} where it should be 0 ({dtype})"


class Cause(Wording):
    """The likely cause, which ends a failure."""

    NO_WINDOW = "Is the window applied at all?"
    WINDOW_OFF_BY_ONE = "Is the window off by one?"
    SHORT_WINDOW = "Is the window off by one? If it is meant to be so short, pass window={window}."
    SEES_FAR = (
        "It sees far ahead. Is the mask missing, or applied after the softmax?"
        " Is a statistic or a scale taken over time?"
    )
    BLOCK_BOUNDARY = "Earlier positions see no later one. Is the mask wrong at the boundary of a block?"
    SEES_NEAR = "It sees only a little ahead. Is a mask off by one, or a convolution padded on both sides?"

    STATELESS = "The step gives the same results without its state. Is a misspelt keyword swallowed by **kwargs?"
    FIRST_CHUNK = "The state plays no part yet. Is the first state wrong, or does the full pass see later positions?"
    LONG_CHUNKS = (
        "It is wrong only in chunks of several positions. Is the causal mask aligned to the top left, where it must end"
        " at the bottom right? Is the state advanced by one position for the whole chunk?"
    )
    AFTER_LONG_CHUNK = "One position at a time is right. Is the state that a long chunk leaves wrong, or its length?"
    RING_BUFFER = (
        "The first {position} positions are right. Is {position} the length of a window or of a ring buffer, which the"
        " two passes apply differently?"
    )
    ANY_STATE = "It is wrong as soon as there is a state. Is a position offset forgotten, or part of the state lost?"
    REWIND = "Without rewinds it is right. Does rewind leave a length, a position or a part of the state as it was?"

    LOSS_THAT_MIXES = (
        "Does the end of one sequence predict the start of the next? If the loss is meant to mix sequences, as a"
        " contrastive one is, leave it out with outputs=."
    )
    LOSS_OVER_PADDING = "Is the loss masked, also after its targets are shifted? If not, leave it out with outputs=."
    EQUAL_LENGTHS = "Uneven lengths are handled correctly, and these are equal."
    ROWS_MIX = "Nothing is padded. Do the rows see each other?"
    ONE_SIDE = "Padding on the right is handled correctly, so the fault is only on the {side}."
    MASK_IS_IGNORED = "Does the mask reach every attention, convolution, recurrence and mean?"
    NAN_FROM_PADDING = "Does a padded position see no key at all, or is a row of zeros normalised?"
    POSITIONS_FROM_START = (
        "The padding's values play no part. Are positions counted from the start of the row, not the mask?"
    )
    PADDED_LENGTH = "The padding's values play no part. Is a mean or a scale taken over the padded length?"

    POSITIONS_DO_NOT_RESTART = (
        "The first sequence is right, and none sees another. Do the positions restart at each boundary?"
    )
    PACKED_LENGTH = "No sequence sees another's values. Does something depend on the packed length, or on the offsets?"
    OFFSETS_ARE_IGNORED = "It sees other positions outside too. Does every mask, convolution and state use the offsets?"
    BOUNDARY_OFF_BY_ONE = "It sees no other position outside. Is a boundary off by one?"


class Untestable(Wording):
    """Why a sequence check would say nothing."""

    TOO_SHORT = "it needs a row of two positions or more, and has {length}"
    ALL_ZERO = "every output is zero or not finite, and so does not depend on the positions; use other weights"
    NAN = "f returns NaN for these arguments; check_finite names the line that makes it"
    INDEPENDENT = (
        "the result does not depend on the sequences. Use random values or at least two distinct token ids, and weights"
        " that are not zero"
    )
    NO_OTHER_VALUES = "f raises or is not finite when the sequences hold other values of the same range"
    RANDOM = "f draws random numbers, which differ with the shape; switch dropout off"
    HIDDEN_BY_ROUNDING = (
        "results change a little with positions that they must not see. In 16 bits that may be rounding, and may hide"
        " a leak. Let f run in float32, or pass embeddings in place of token ids"
    )
    OTHER_AXIS = (
        "no position on axis {axis} sees another, and f does mix along axis {other}. If the positions lie there, pass"
        " axis={other}"
    )
    NO_KNOWN_AXES = (
        "{name} of shape {shape} has neither one axis of positions nor one value for each sequence, so a leak in it"
        " would not show. Select the other outputs with outputs="
    )
    POOLED_OR_NOT = (
        "{name} has {length} entries on axis {axis} for any length, and they may or may not be positions. Use another"
        " length, or select the other outputs with outputs="
    )
    LONG_WINDOW = "a window of {window} hides nothing in {length} positions; use more"
    ONE_CHUNK = "a single chunk never uses the state; give two or more"
    NO_STATE = "the step gives the same results without its state, and so does the full pass, so no cache is tested"

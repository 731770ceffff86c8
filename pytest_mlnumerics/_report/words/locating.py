"""Where a failure began: the first wrong layer, and the operation that made a NaN or an infinity."""

from ..._core.messages import Wording


class Layer(Wording):
    FIRST_WRONG = "first wrong layer: {name} ({type}), {which_pass}, call {number} of {calls}"
    MAY_BE_INSIDE = "The fault may lie in a layer inside it that could not be judged: {layers:first 3}"
    OWN_CODE = "Its own layers are right, so the fault is in its own code."
    OTHERS = "other wrong layers: {count} ({names:first 3})"

    UNJUDGED = "{name} ({why})"
    NO_PARTNER = "no partner"
    MAY_BE_FUSED = "it differs, but may also do the work of {other}; say so in layers="
    RAISES = "{error:error}"
    UNDECIDED = "its check is inconclusive"
    OTHER_SHAPES = "its outputs have other shapes"
    AMBIGUOUS_BATCH = "it gives other results for a batch than for each example"

    SEARCH_FAILED = "no layer can be blamed: the search failed ({error:error})"
    NO_NAMES_MATCH = (
        "no layer can be blamed: no layer of f has the name of one that the reference calls; pair them with layers="
    )
    SOME_UNJUDGED = "no layer can be blamed: those that were judged are right, and these could not be: {layers:first 3}"
    EACH_IS_RIGHT = (
        "no layer can be blamed: each is right on the reference's inputs, so the fault is in the own code of {type},"
        " or is the sum of errors that are each within their budget"
    )

    FIRST_TO_DIFFER = "first wrong layer: {name} ({type})"
    IN_PARENT = "first wrong layer: {name} ({type}), in its own code before {child}"
    OUTSIDE = "first wrong layer: none; the fault is outside the layers, before {child}"
    NO_POSITIONS = "no layer can be blamed: none has a result with rows and positions"
    AFTER_THE_LAST = "no layer can be blamed: the fault is after the last one"


class Origin(Wording):
    OPERATION = "{site:list}: {cause}"
    IN_LAYER = "in {layer}"
    ARGUMENT = "{name}: it holds {value} at {index}"
    CONSTANT = "no operation: a constant or a fill of infinity reaches the result"
    TRACING_FAILED = "unknown, since tracing it failed ({error:error})"
    DOES_NOT_RECUR = "unknown, since it does not recur when each operation runs alone; try check_contract"
    TOO_MANY = "unknown, since {count} places make such values"


class Operands(Wording):
    """What an operation was given when it made a NaN or an infinity."""

    OPAQUE = "code outside the framework's operators wrote {value:number} at {index}"
    MASKED_ROW = "row {row} of its input is all -inf"
    FROM_INFINITIES = "it makes {value:number} at {index} from an input that holds infinities"
    OVERFLOW_FROM_SIZES = "{dtype} overflow at {index}, from inputs of sizes up to {largest:.3g}"
    FROM_SIZES = "it makes {value:number} at {index}, from inputs of sizes up to {largest:.3g}"
    OVERFLOW = "{dtype} overflow: {formula}"
    INFINITE_SLOPE_AT = "{name} of {value:number} has an infinite slope"
    INFINITE_SLOPE = "{name} has an infinite slope ({formula})"
    RESULT = "{formula} is {value:number}"

    VALUE = "{value:number}"
    INFIX = "{left:number} {sign} {right:number}"
    CALL = "{name}({values:list})"

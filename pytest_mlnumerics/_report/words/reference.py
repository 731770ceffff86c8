"""What `check_reference`, `check_devices` and `check_autocast` say."""

from ..._core.messages import Wording


class Reference(Wording):
    OTHER_DRAWS = (
        "the results differ, but so do the random draws, which the two sides cannot share: {why}. Switch the draws off,"
        " pass them in as an argument, or compare the two with check_distribution"
    )
    DRAWN_OTHERWISE = "{key} is as far from the reference as from another call of f"
    STRUCTURE = "{name}: {difference}"
    MUST_MATCH = "{name} must match: {comparison:comparison}"
    SHAPES_DIFFER = "{key}: shapes differ: {ours} and the reference's {theirs}"
    DTYPES_DIFFER = "{key}: dtypes differ: {ours} and the reference's {theirs}"
    DTYPE_IS_NO_ARGUMENTS = (
        "{key}: dtypes differ: {ours}, where the reference's follows its arguments' ({dtypes:list})."
        " Pass check_dtype=False if that is meant"
    )

    FORWARD_RAISES = "the forward pass raises {error:whole error}"
    BACKWARD_RAISES = "the backward pass raises {error:whole error}"
    NOT_DIFFERENTIABLE = "f is not differentiable, but the reference is."
    NO_BACKWARD = "If f has no backward pass, pass grads=False."
    DETACHED = "No output of f has a gradient. If f has no backward pass, pass grads=False."

    UNALIASED = "unaliased"
    ALSO_UNALIASED = "{reason}, unaliased"
    OTHER_WEIGHTS = "The modules hold different values for {names:first 6}; load one's state_dict into the other."
    WRONG_RANKS = "{key} is wrong only in the part from rank {ranks:and}."
    WRONG_IN_MODEL = "wrong in the whole model: {names:first 3}"

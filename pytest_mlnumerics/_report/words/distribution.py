"""What `check_distribution` says."""

from ..._core.messages import Wording

STATISTICS = {0: "minimum", 0.25: "lower quartile", 0.5: "median", 0.75: "upper quartile", 1: "maximum"}


class Sampling(Wording):
    DISTRIBUTION = "the distribution of {name}"
    INDEPENDENCE = "independence"

    IMPOSSIBLE = "{place} is {value:number} in call {call:,}, which has probability zero"
    OTHER_SHAPES = "the results differ in shape: {ours} and the reference's {theirs}"
    ONLY_F_HAS_NAN = "a result has a NaN, and none of the reference's {calls:,} has"
    DOES_NOT_VARY = "all {calls:,} calls give the same result"
    CONSTANT_SEED = (
        "likely cause: the seed is a constant, or the module is in eval mode. A JAX key must be among the arguments"
    )
    HISTOGRAM = "{bars:histogram}"
    CERTAIN = "After {calls:,} calls, chance explains this less than once in 10^9 checks."

    MAY_NOT_VARY = (
        "all {calls:,} calls give the same result, and other results are too unlikely to tell whether the seed is a"
        " constant. Pass arguments that spread the probability"
    )
    TOO_COARSE = (
        "{calls:,} calls would not show a shift of under {resolution:percent} in the distribution, and the limit is 5%."
        " Pass more calls= or a larger result. If the results' dtype is coarse beside their spread, pass a wider one"
    )


class Frequency(Wording):
    TOO_FREQUENT = "too frequent in {place}: {outcome}, {amount}"
    TOO_RARE = "too rare in {place}: {outcome}, {amount}"
    AMOUNT = "with {share:percent} of the draws ({count:,} of {draws:,}), where {expected:percent} is expected"
    SHARES = "with about {share:percent} of the draws, where the reference has {expected:percent}"
    BESIDE_REFERENCE = (
        "with {share:percent} of the draws ({count:,} of {draws:,}), where the reference has {expected:percent}"
    )


class Outcome(Wording):
    CLASS = "class {index}"
    OTHER_CLASSES = "the others"
    ROW = "row {row} of {name}"
    UNLIKELY_CLASSES = "the least likely classes"
    LIKELY_CLASSES = "the likeliest classes"
    LOWEST = "the lowest values"
    HIGHEST = "the highest values"
    QUANTILES = "quantiles {low:percent} to {high:percent}"

    OVER = "{score} over {threshold}"
    NOT_OVER = "{score} of at most {threshold}"
    FROM = "{score} of at least {threshold}"
    UNDER = "{score} under {threshold}"
    VALUES = "values"
    MAGNITUDES = "magnitudes"
    TIMES_SEEN = "classes with a count so far"
    SHARE_SEEN = "classes with a share so far"
    NUMBER = "{value:.4g}"
    OF_THE_REFERENCE = "the reference's {statistic} for that element"
    BETWEEN = "{low:.4g} to {high:.4g}"


class Dependence(Wording):
    TOGETHER = "{elements} rise and fall together, in {count:,.0f} of {trials:,.0f} comparisons, and not in half"
    OPPOSITE = "{elements} move in opposite ways, in {count:,.0f} of {trials:,.0f} comparisons, and not in half"
    MORE_ALIKE = "{elements} are more alike than the reference's, in {count:,.0f} of {trials:,.0f} batches of calls"
    LESS_ALIKE = "{elements} are less alike than the reference's, in {count:,.0f} of {trials:,.0f} batches of calls"

    PAIR = "{first} and {second}"
    AT_OFFSET = "elements that are {offset:,} apart, such as {first} and {second},"
    ACROSS_CALLS = "calls that are {lag} apart, as in {first} of the earlier one and {second} of the later,"
    SHARED = "likely cause: they share their noise. A key or a seed is used twice, or an offset into the stream is lost"
    NOT_ADVANCED = "likely cause: a call advances the generator by less than it draws, or the seeds repeat"

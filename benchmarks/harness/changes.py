"""Compares the outcomes of a run with the record."""

# A group may take this many times its recorded calls or samples. Unlike time, counts are the same on any machine.
ALLOWED_GROWTH = 1.2
# Sampling stops at 2, 4, 8, 16 or 32 samples, so a small group's counts move in steps that are no real slowdown.
ALLOWED_EXTRA = 32


def changes(recorded, outcomes):
    """One line for each difference that fails a run. Both lists are those of one group."""
    before = {outcome.name: outcome for outcome in recorded}
    after = {outcome.name: outcome for outcome in outcomes}
    if len(after) < len(outcomes):
        raise ValueError(f"two cases of {outcomes[0].group} have the same labels")

    lines = [f"gone: {name}" for name in before if name not in after]
    for name, outcome in after.items():
        if name not in before:
            lines.append(f"new: {name}: {outcome.verdict}")
        elif outcome.verdict != before[name].verdict:
            lines.append(f"{_direction(before[name], outcome)}: {name}: {before[name].verdict} -> {outcome.verdict}")

    common = [name for name in after if name in before]
    for count in ("calls", "samples"):
        old = sum(getattr(before[name], count) for name in common)
        new = sum(getattr(after[name], count) for name in common)
        if new > max(ALLOWED_GROWTH * old, old + ALLOWED_EXTRA):
            lines.append(f"slower: {' / '.join(outcomes[0].group)}: {old:,} -> {new:,} {count}")
    return lines


def _direction(before, after):
    if after.verdict == after.expected:
        return "better"
    if after.verdict == "pass":
        return "FALSE PASS"
    if before.verdict == before.expected:
        return "worse"
    return "changed"

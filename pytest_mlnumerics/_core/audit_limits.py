"""What the report and the audit say of a tolerance. The plugin loads this, so it needs no NumPy."""

# The rtols that a suggestion chooses from. A site keeps the atol that each would need.
RTOLS = (1e-12, 1e-9, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 2e-3, 1e-2, 2e-2, 4e-2)
LOOSE_ERROR = 0.1
TIGHT_SHARE = 0.8
HEADROOM = 1.7  # a suggestion, or a default in place of a tolerance, leaves the worst error under 60% of what it allows
FINDINGS = ("failed", "vacuous", "loose", "tight", "aliased")

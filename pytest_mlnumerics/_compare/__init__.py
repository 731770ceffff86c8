"""The comparison engine, and the reports that explain its verdicts."""

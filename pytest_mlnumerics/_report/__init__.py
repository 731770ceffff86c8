"""All wording of the checks. `words/` has the templates, and the other modules turn a report into text."""

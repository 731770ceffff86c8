"""The templates of everything that a check can say. They import nothing else, so any layer may use them.

A field's format, as in `{names:first 3}`, is either Python's own or one of those in `_report/text.py`.
"""

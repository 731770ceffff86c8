"""Prints results as the Markdown tables that the docs hold."""

import itertools


def share(count, total):
    return f"{count:,}/{total:,} ({100 * count / max(total, 1):.1f}%)"


def print_table(header, rows):
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()

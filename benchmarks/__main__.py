"""Runs the benchmarks, and prints each verdict that differs from the record.

It exits with 1 if a verdict has changed, if a group takes over a fifth more calls or samples, or if a table in
docs/benchmarks.md does not match the record.
"""

import argparse
import os
import pkgutil
import sys

from . import speed, verdicts
from .harness import runner, workers

VERDICTS = [module.name for module in pkgutil.iter_modules(verdicts.__path__)]
SPEED = [module.name for module in pkgutil.iter_modules(speed.__path__)]


def parse_options():
    epilog = f"Verdicts: {', '.join(VERDICTS)}. Speed: {', '.join(SPEED)}."
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=epilog)
    parser.add_argument("names", nargs="*", default=VERDICTS, help="by default, all benchmarks of verdicts")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the groups whose labels contain this text")
    parser.add_argument(
        "--share", type=float, metavar="SECONDS", help="run random groups, for about this much CPU time"
    )
    parser.add_argument("--seed", type=int, default=0, help="the seed that chooses the share")
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="keep the peers' recorded verdicts")
    parser.add_argument("--update", action="store_true", help="write the record, and the tables in docs/benchmarks.md")
    parser.add_argument("--verbose", action="store_true", help="print the report of each wrong verdict")
    options = parser.parse_args()
    for name in options.names:
        if name not in VERDICTS + SPEED:
            parser.error(f"there is no benchmark {name!r}. {epilog}")
    return options


def main():
    options = parse_options()
    for name in options.names:
        if name in SPEED:
            runner.run_speed(name, options)

    os.environ.update(workers.ENVIRONMENT)  # after the speed benchmarks, which use the machine's best kernels
    names = [name for name in options.names if name in VERDICTS]
    if options.share is None:
        chosen = {name: list(workers.groups_of(name)) for name in names}
    else:
        chosen = runner.share_of(names, options.share, options.seed)
    chosen = {name: [group for group in chosen[name] if options.only in " / ".join(group)] for name in names}
    if names and not any(chosen.values()):
        sys.exit("no group was chosen; check --only and --share")

    changed = [name for name in names if not runner.run_verdicts(name, chosen[name], options)]
    if changed:
        sys.exit(f"These differ from the record: {', '.join(changed)}. If that is meant, run them again with --update.")


if __name__ == "__main__":
    main()

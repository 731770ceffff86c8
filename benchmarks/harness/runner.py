"""Runs benchmarks, prints how they differ from the record, and updates the record and the manual if asked to."""

import importlib
import random
from dataclasses import replace

from . import headline, record, workers
from .changes import changes
from .tables import PAGE, as_markdown, grouped, with_tables


def share_of(benchmarks, seconds, seed):
    """Choose groups at random, which take about `seconds` of CPU time in all. Each benchmark gets an equal part."""
    recorded = record.read_seconds()
    chosen = {}
    for benchmark in benchmarks:
        groups = [group for name, group in recorded if name == benchmark]
        random.Random(f"{seed} {benchmark}").shuffle(groups)
        seconds_left = seconds / len(benchmarks)
        chosen[benchmark] = []
        for group in groups:
            cost = recorded[benchmark, group] + workers.overhead_seconds(benchmark, group)
            if cost <= seconds_left:
                chosen[benchmark].append(group)
                seconds_left -= cost
    return chosen


def run_verdicts(benchmark, groups, options):
    """Run some groups of a benchmark. Return whether their outcomes and the manual's tables match the record."""
    recorded = grouped(record.read_outcomes(benchmark), lambda outcome: outcome.group)
    declared = workers.groups_of(benchmark)
    differences = [f"gone: {' / '.join(group)}" for group in recorded if group not in declared]
    groups = [group for group in groups if group in declared]

    results = {}
    if groups:
        for group, outcomes in workers.run_groups(benchmark, groups, with_peers=options.peers):
            results[group] = outcomes
            differences += changes(recorded.get(group, []), outcomes)
            if options.verbose:
                _print_wrong_verdicts(outcomes)
    print(_summary(benchmark, results, recorded), *differences, sep="\n  ", flush=True)

    if options.update:
        _update_record(benchmark, declared, results, recorded)
    tables = workers.module_of(benchmark).tables(record.read_outcomes(benchmark))
    if options.update:
        _write_tables(tables)
        headline.README.write_text(headline.current_readme(), encoding="utf-8")
        return True
    page = PAGE.read_text(encoding="utf-8")
    if with_tables(page, tables) != page:
        print(f"  its tables in {PAGE.name} do not match the record")
        return False
    return not differences


def run_speed(benchmark, options):
    tables = importlib.import_module(f"benchmarks.speed.{benchmark}").tables()
    print(benchmark, *map(as_markdown, tables.values()), sep="\n", flush=True)
    if options.update:
        _write_tables(tables)


def _summary(benchmark, results, recorded):
    now = [outcome for outcomes in results.values() for outcome in outcomes]
    before = [outcome for group in results for outcome in recorded.get(group, [])]
    recorded_seconds = record.read_seconds()
    figures = {
        "cases": (len(now), len(before)),
        "calls": (sum(outcome.calls for outcome in now), sum(outcome.calls for outcome in before)),
        "samples": (sum(outcome.samples for outcome in now), sum(outcome.samples for outcome in before)),
        "s of CPU": (
            sum(outcome.seconds for outcome in now),
            sum(recorded_seconds.get((benchmark, group), 0) for group in results),
        ),
    }
    parts = [f"{new:,.0f} {unit} (recorded: {old:,.0f})" for unit, (new, old) in figures.items()]
    return f"{benchmark}: {', '.join(parts)}"


def _print_wrong_verdicts(outcomes):
    for outcome in outcomes:
        if outcome.verdict not in (outcome.expected, "skipped"):
            print(f"{outcome.name}: {outcome.verdict}, not {outcome.expected}", outcome.report, sep="\n", flush=True)


def _update_record(benchmark, declared, results, recorded):
    """Groups that were not run keep their outcomes, and so do peers."""
    recorded_peers = {outcome.name: outcome.peers for outcomes in recorded.values() for outcome in outcomes}
    outcomes = []
    for group in declared:
        for outcome in results.get(group, recorded.get(group, [])):
            outcomes.append(replace(outcome, peers=outcome.peers or recorded_peers.get(outcome.name, {})))
    record.write_outcomes(benchmark, outcomes)

    seconds = {
        (name, group): value
        for (name, group), value in record.read_seconds().items()
        if name != benchmark or group in declared
    }
    for group, group_outcomes in results.items():
        seconds[benchmark, group] = sum(outcome.seconds for outcome in group_outcomes)
    record.write_seconds(seconds)


def _write_tables(tables):
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8"), tables), encoding="utf-8")

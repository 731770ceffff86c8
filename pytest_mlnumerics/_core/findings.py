"""What a check finds and what it leaves out, as records."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from .keys import Key
from .messages import Message, Wording

if TYPE_CHECKING:
    from .._compare.margin import Margin
    from .._judge.measurement import Measurement
    from .._judge.pairs import Pair


class Verdict(enum.Enum):
    OK = enum.auto()
    WRONG = enum.auto()
    INCONCLUSIVE = enum.auto()


@dataclass(frozen=True)
class Finding:
    """The verdict on one result or one property. Every check reports through this type."""

    verdict: Verdict
    problem: Message | None = None  # what is wrong, or why the check cannot tell
    notes: tuple[Message, ...] = ()
    key: Key | None = None  # the result that it is about
    reason: Message | None = None  # the circumstances of the run, unless it was the plain one
    measurement: Measurement | None = None  # if two floating or integer arrays were compared
    pair: Pair | None = None  # the runs that disagree. A finding that is OK has none, which frees their memory
    cause: BaseException | None = None  # an exception of the user's function
    blames_arguments: bool = True  # if it is inconclusive, whether other arguments might settle the matter

    @property
    def is_wrong(self) -> bool:
        return self.verdict is Verdict.WRONG

    def says(self, topic: Wording) -> bool:
        return any(message is not None and message.topic is topic for message in (self.problem, *self.notes))


def wrong(problem: Message, *notes: Message, **fields: Any) -> Finding:
    return Finding(Verdict.WRONG, problem, notes, **fields)


def inconclusive(problem: Message, *notes: Message, **fields: Any) -> Finding:
    return Finding(Verdict.INCONCLUSIVE, problem, notes, **fields)


class Stop(Exception):
    """Ends a check at a finding that makes further runs pointless. The user gets the report in its place."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


class Skip(NamedTuple):
    part: Message
    why: Message
    is_requested: bool = False  # the caller left it out, so pytest's summary does not mention it


class Bar(NamedTuple):
    """Of a histogram of draws."""

    label: Message
    share: float
    expected: float


@dataclass(frozen=True)
class Location:
    """Where a failure began."""

    began_at: Message | None = None  # the operation that made the first NaN or infinity
    layer: str | None = None  # the first wrong layer
    layer_notes: Sequence[Message] = ()
    judged_layers: list[dict[str, Any]] | None = None  # for the plot in the HTML report
    histogram: Sequence[Bar] = ()  # likewise


@dataclass
class Report:
    """What one comparison, or one whole check, has found so far."""

    findings: list[Finding] = field(default_factory=list)
    skips: list[Skip] = field(default_factory=list)
    notes: list[Message] = field(default_factory=list)  # shown only in a failure
    checked: list[str | Key | Message] = field(default_factory=list)
    location: Location = Location()
    margin: Margin | None = None  # how much of its tolerance the check used, for the audit

    @property
    def wrong(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_wrong]

    @property
    def not_passed(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.verdict is not Verdict.OK]

    @property
    def failure(self) -> Finding | None:
        """The finding that decides the verdict: the first wrong one, or else the first inconclusive one."""
        return next(iter(self.wrong or self.not_passed), None)

    def add(self, other: Report) -> None:
        self.findings += other.findings
        self.skips += other.skips
        self.notes += other.notes
        self.checked += other.checked

    def skip(self, part: Message, why: Message, *, is_requested: bool = False) -> None:
        self.skips.append(Skip(part, why, is_requested))

    def has_skipped(self, part: Message) -> bool:
        return any(skip.part == part for skip in self.skips)

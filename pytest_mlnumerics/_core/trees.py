"""The tree walker: takes nested containers apart, alone or two in step, and puts them together again."""

from __future__ import annotations

import copy
import dataclasses
import enum
import inspect
from collections.abc import Callable, ItemsView, Iterator, Mapping, Sequence, ValuesView
from typing import Any, NamedTuple, Protocol, TypeAlias

# A linked list of (parent, format, key), so that a path costs nothing until it is shown.
Path: TypeAlias = "tuple[Path, str, Any] | None"
ITEM, ATTRIBUTE = "[{!r}]", ".{}"
_SCALARS = frozenset({int, float, bool, complex, str, bytes, type(None)})
_DEEPEST = 100_000
_MOST_KEYS = 20  # that a message lists
_OBJECT, LABELLED = "object", "labelled"
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE


class Node(NamedTuple):
    """One level of a tree. Two nodes pair up when their `kind`, keys and `static` data agree."""

    kind: str
    children: Mapping[Any, Any]
    rebuild: Callable[[list[Any]], Any]
    step: str = ITEM
    static: Any = None


class Pair(NamedTuple):
    """Two leaves at one path, or two nodes and the reason why they do not pair up."""

    path: Path
    actual: Any
    expected: Any
    problem: str | None = None


class Ignoring(Protocol):
    def __call__(self, path: str) -> bool: ...

    def reaches_below(self, path: str) -> bool: ...


def render(path: Path, *, whole: bool = True) -> str:
    steps = []
    while path is not None:
        path, step, key = path
        steps.append(step.format(key))
    if len(steps) > 60 and not whole:
        steps[20:-20] = [f"...({len(steps) - 40} levels)..."]
    return "".join(reversed(steps))


def type_name(value: Any) -> str:
    module = type(value).__module__.partition(".")[0]
    return type(value).__name__ if module == "builtins" else f"{module}.{type(value).__name__}"


class Walker:
    """Walks trees. The backends say what is an array, and open the nodes that their frameworks register."""

    def __init__(
        self,
        is_array: Callable[[Any], bool],
        registered: Callable[[Any], Node | None],
        *,
        objects: bool = False,
        labelled: Callable[[Any], Node | None] | None = None,
    ) -> None:
        """With `objects`, an instance that has only attributes and no `==` is a node too.

        `labelled` opens the tables and arrays that have labels, which would otherwise pass for mappings.
        """
        self._is_array, self._registered, self._objects, self._labelled = is_array, registered, objects, labelled

    def without_labels(self) -> Walker:
        return Walker(self._is_array, self._registered, objects=self._objects)

    def open(self, value: Any) -> Node | None:
        """The top level of `value`, or None for a leaf."""
        kind = type(value)
        if self._is_array(value) or kind in _SCALARS or isinstance(value, str | bytes | bytearray | type):
            return None
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            fields = dict(zip(kind._fields, value, strict=True))
            return Node("record", fields, kind._make, ATTRIBUTE)
        if isinstance(value, list | tuple):
            return Node("sequence", dict(enumerate(value)), kind)
        if kind is not dict and self._labelled and (node := self._labelled(value)):
            return node
        if isinstance(value, Mapping):
            return self._mapping(value)
        if dataclasses.is_dataclass(kind):
            return _dataclass(value)
        # Asked of the class, since some trees forward unknown attributes to their leaves.
        if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):
            return self._mapping(value)
        if isinstance(value, Sequence):
            return Node("sequence", dict(enumerate(value)), kind)
        if self._objects and isinstance(value, ValuesView | ItemsView):
            return self._mapping(dict(value)) if isinstance(value, ItemsView) else self.open(list(value))
        return self._registered(value) or (plain_object(value) if self._objects else None)

    def pairs(
        self,
        actual: Any,
        expected: Any,
        *,
        strict: bool,
        path: Path = None,
        ignored: Ignoring | None = None,
        doubtful: Callable[[Any, Any], list[int] | None] | None = None,
    ) -> Iterator[Pair]:
        """Walk two trees in step. A node that faces a leaf is handed over as a leaf.

        `doubtful` may know, of two flat sequences, at which positions alone they have to be visited.
        """
        levels: list[Iterator[tuple[Path, Any, Any]]] = [iter([(path, actual, expected)])]
        ignoring_levels = 0  # so many of the outermost lie above something that is ignored
        # Seeing a pair of nodes once is enough, which also ends cycles. Holding them keeps their ids unique.
        seen: dict[tuple[int, int], tuple[Any, Any]] = {}
        while levels:
            if (following := next(levels[-1], None)) is None:
                levels.pop()
                continue
            path, actual, expected = following
            ignoring_levels = min(ignoring_levels, len(levels) - 1)
            ignores = ignored and ignoring_levels == len(levels) - 1 and ignored.reaches_below(render(path))
            if strict and type(actual) is not type(expected) and not self._alike(actual, expected):
                yield Pair(path, actual, expected, f"types differ: {type_name(actual)} and {type_name(expected)}")
            elif doubtful and not ignores and (positions := doubtful(actual, expected)) is not None:
                yield from (Pair((path, ITEM, index), actual[index], expected[index]) for index in positions)
            elif (left := self.open(actual)) is None or (right := self.open(expected)) is None:
                yield Pair(path, actual, expected)
            elif actual is expected and left.kind == _OBJECT:
                yield Pair(path, None, None)  # equal to itself, as `==` has it
            else:
                if (id(actual), id(expected)) in seen:
                    continue
                if not ignores:  # or else another path to these nodes has more to compare
                    seen[id(actual), id(expected)] = actual, expected
                if len(levels) > _DEEPEST:
                    raise ValueError(f"the trees are over {_DEEPEST:,} levels deep; do they contain themselves?")
                if left.kind != right.kind and all(isinstance(x, tuple | list) for x in (actual, expected)):
                    # A namedtuple facing a plain sequence.
                    left, right = (Node("sequence", dict(enumerate(x)), list) for x in (actual, expected))
                elif {left.kind, right.kind} == {LABELLED, "mapping"} and all(
                    hasattr(x, "keys") for x in (actual, expected)
                ):
                    left, right = self._mapping(actual), self._mapping(expected)  # a table facing a dict of its columns
                if ignored and ignores:
                    ignoring_levels += 1
                    left, right = (_without(node, path, ignored) for node in (left, right))
                if problem := _mismatch(actual, left, expected, right):
                    yield Pair(path, actual, expected, problem)
                if left.kind == right.kind:
                    levels.append(_shared_children(path, left, right))

    def paths(self, tree: Any, path: Path, enters: Callable[[str], bool]) -> Iterator[str]:
        """Those of the leaves, and of the nodes that are not entered."""
        pending = [(path, tree)]
        while pending:
            path, tree = pending.pop()
            if enters(text := render(path)) and (node := self.open(tree)):
                pending += reversed([((path, node.step, key), child) for key, child in node.children.items()])
            else:
                yield text

    def map(
        self, function: Callable[[Path, Any], Any], tree: Any, path: Path = None, above: tuple[int, ...] = ()
    ) -> Any:
        """`tree` with each leaf or empty node replaced. A part in which nothing changed is kept as it is."""
        node = self.open(tree)
        if node is None or not node.children:
            return function(path, tree)
        if id(tree) in above:
            return tree  # an attribute that points back at its owner
        if len(above) > 200:
            raise ValueError("the tree contains itself or is over 200 levels deep; pass a flatter one")
        above = (*above, id(tree)) if node.kind == _OBJECT else (*above, 0)
        new = [self.map(function, v, (path, node.step, k), above) for k, v in node.children.items()]
        unchanged = all(a is b for a, b in zip(new, node.children.values(), strict=True))
        return tree if unchanged else node.rebuild(new)

    def leaves(self, tree: Any, *, empty_nodes: bool = False) -> list[tuple[Path, Any]]:
        found = []

        def collect(path: Path, leaf: Any) -> Any:
            if empty_nodes or self.open(leaf) is None:
                found.append((path, leaf))
            return leaf

        self.map(collect, tree)
        return found

    def _alike(self, actual: Any, expected: Any) -> bool:
        # A Parameter and a Tensor are both arrays; the comparison checks their frameworks.
        return self._is_array(actual) and self._is_array(expected)

    def _mapping(self, value: Any) -> Node:
        children = value if type(value) is dict else {key: value[key] for key in value.keys()}  # noqa: SIM118

        def rebuild(new: list[Any]) -> Any:
            items = dict(zip(children, new, strict=True))
            if isinstance(value, dict):
                clone = copy.copy(value)  # keeps what a subclass holds besides its items
                for key, item in items.items():
                    clone[key] = item
                return clone
            # Its framework knows what else it holds, such as a TensorDict's batch size.
            node = self._registered(value)
            if node and list(map(id, node.children.values())) == list(map(id, children.values())):
                return node.rebuild(new)
            return type(value)(items)

        return Node("mapping", children, rebuild)


def _without(node: Node, path: Path, ignored: Callable[[str], bool]) -> Node:
    kept = {key: child for key, child in node.children.items() if not ignored(render((path, node.step, key)))}
    return node._replace(children=kept)


def _shared_children(path: Path, left: Node, right: Node) -> Iterator[tuple[Path, Any, Any]]:
    """One at a time, so that each pair is still in the cache when it is compared."""
    for key, child in right.children.items():
        if key in left.children:
            yield (path, right.step, key), left.children[key], child


def _dataclass(value: Any) -> Node:
    names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]

    def rebuild(new: list[Any]) -> Any:
        clone = copy.copy(value)
        for name, item in zip(names, new, strict=True):
            object.__setattr__(clone, name, item)
        return clone

    return Node("record", {name: getattr(value, name) for name in names}, rebuild, ATTRIBUTE)


def attributes(value: Any) -> dict[str, Any] | None:
    """The whole state of an instance of a class written in Python, or None if some of it may lie in C."""
    kind = type(value)
    bases = kind.__mro__[:-1]
    # C code that adds state has a __new__ of its own, which is no Python function.
    makers = (vars(base)["__new__"] for base in bases if "__new__" in vars(base))
    if not all(isinstance(maker, staticmethod) for maker in makers) or not all(b.__flags__ & _HEAP_TYPE for b in bases):
        return None
    if isinstance(value, enum.Enum):
        return None
    found = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    for base in bases:
        for name, slot in vars(base).items():
            if inspect.ismemberdescriptor(slot) and hasattr(value, name):
                found[name] = slot.__get__(value)
    return found


def plain_object(value: Any) -> Node | None:
    compares: Any = type(value).__eq__
    if compares is not object.__eq__ or not (children := attributes(value)):
        return None

    def rebuild(new: list[Any]) -> Any:
        clone = copy.copy(value)
        for name, item in zip(children, new, strict=True):
            object.__setattr__(clone, name, item)
        return clone

    return Node(_OBJECT, children, rebuild, ATTRIBUTE)


def _mismatch(actual: Any, left: Node, expected: Any, right: Node) -> str | None:
    if (
        left.kind != right.kind
        or (left.kind == _OBJECT and type(actual) is not type(expected))
        or (left.kind == LABELLED and left.step != right.step)
    ):
        return f"types differ: {type_name(actual)} and {type_name(expected)}"
    if left.static != right.static:
        return f"static data differ: {left.static!r} and {right.static!r}"
    if left.children.keys() == right.children.keys():
        return None
    if left.kind == "sequence":
        return f"lengths differ: {len(left.children)} and {len(right.children)}"
    missing = [key for key in right.children if key not in left.children]
    extra = [key for key in left.children if key not in right.children]
    parts = [f"{label} {_listed(keys)}" for label, keys in (("missing", missing), ("unexpected", extra)) if keys]
    return "keys differ: " + ", ".join(parts)


def _listed(keys: list[Any]) -> str:
    return f"{keys[:_MOST_KEYS]}" + f" and {len(keys) - _MOST_KEYS:,} more" * (len(keys) > _MOST_KEYS)

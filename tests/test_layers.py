import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import pytest_mlnumerics

PACKAGE = Path(pytest_mlnumerics.__file__).parent
# Each row may import those above it, and no other folder of its own row.
ROWS = [
    ["_core"],
    ["_report.words"],
    ["_numerics", "_backends"],
    ["_run", "_compare", "_capabilities"],
    ["_judge", "_locating", "_strategies", "_audit"],
    ["_report"],
    ["_checks.common"],
    [
        "_checks.gradients",
        "_checks.reference",
        "_checks.contract",
        "_checks.distribution",
        "_checks.finite",
        "_checks.quantizer",
        "_checks.sequences",
        "strategies",
    ],
    ["_suites", "_ranks", "dropin"],
    ["plugin"],
]
MODULES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}


def imports(module):
    """Each of the package's modules that it imports, even inside a function, and the top name of each other."""
    file = MODULES[module]
    tree, folder = ast.parse(file.read_text(encoding="utf-8")), file.relative_to(PACKAGE).parts[:-1]
    for_types = {
        node
        for block in ast.walk(tree)
        if isinstance(block, ast.If) and "TYPE_CHECKING" in ast.dump(block.test)
        for node in block.body
    }
    for node in set(ast.walk(tree)) - for_types:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]
        elif isinstance(node, ast.ImportFrom):
            base = ".".join([*folder[: len(folder) - node.level + 1], *filter(None, [node.module])])
            named = (f"{base}.{alias.name}".lstrip(".") for alias in node.names)
            yield from (name if name in MODULES else base for name in named)


def layer_of(module):
    return next(
        ((row, layer) for row, layers in enumerate(ROWS) for layer in layers if f"{module}.".startswith(f"{layer}.")),
        None,
    )


def test_imports_point_down_and_never_sideways():
    assert {module for module in MODULES if layer_of(module) is None} == {"__init__", "_entry", "_checks"}
    for module in filter(layer_of, MODULES):
        row, layer = layer_of(module)
        forbidden = {"torch", "jax"} - ({"torch"} if module == "dropin" else set(module.split("."))) | (
            set() if layer == "plugin" else {"pytest", "_pytest", "pluggy"}
        )
        for imported in imports(module):
            other = layer_of(imported) if imported in MODULES else None
            assert imported not in forbidden and (other is None or other[1] == layer or other[0] < row), (
                module,
                imported,
            )


def test_imports_form_no_circle():
    graph = {module: {name for name in imports(module) if name in MODULES} - {module} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_a_suite_that_uses_nothing_loads_nothing_heavy(run, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    source = """
        import sys
        from pytest_mlnumerics import requires_cuda

        def test_light():
            assert not {"numpy", "torch", "jax", "hypothesis", "ml_dtypes", "safetensors"} & sys.modules.keys()

        @requires_cuda
        def test_deselected(): ...
    """
    run(source, "-p", "mlnumerics", "-k", "light", fresh=True).assert_outcomes(passed=1)


def test_functions_work_without_pytest_or_a_framework():
    program = """if True:
        import sys, numpy as np
        from pytest_mlnumerics import assert_close, check_reference, objects_are_equal
        assert_close(np.ones(3), 1)
        check_reference(np.exp, np.exp, np.ones(3, "f"))
        assert not objects_are_equal([1], (1,))
        assert not {"pytest", "torch", "jax", "hypothesis"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True)


def test_every_public_name_resolves():
    assert all(getattr(pytest_mlnumerics, name) is not None for name in pytest_mlnumerics.__all__)
    with pytest.raises(AttributeError, match="assert_closee"):
        _ = pytest_mlnumerics.assert_closee

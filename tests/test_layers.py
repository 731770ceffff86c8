import ast
import subprocess
import sys
from pathlib import Path

import pytest

import pytest_mlnumerics

PACKAGE = Path(pytest_mlnumerics.__file__).parent
LAYERS = ["_core", "_backends", "_checks", "plugin"]


def imports(file):
    """Each absolute import, and the top folder of each relative one."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]
        elif isinstance(node, ast.ImportFrom) and file.parents[node.level - 1] == PACKAGE:
            yield from [node.module.partition(".")[0]] if node.module else (alias.name for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    files = list((PACKAGE / layer).rglob("*.py"))
    assert files
    for file in files:
        forbidden = {*LAYERS[LAYERS.index(layer) + 1 :], "torch", "jax"} - {file.parent.name}
        forbidden |= set() if layer == "plugin" else {"pytest", "_pytest", "pluggy"}
        assert not forbidden.intersection(imports(file)), file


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

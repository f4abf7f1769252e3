"""Every tuning number has a name, so that it has a reason and benchmarks/tuning.py can move it."""

import ast

from tests.tools import ROOT

# Halves, powers and indices; the cubic's solution; the variance of a uniform delay and of a
# spline; the bases and digits of round numbers; a minute.
ARITHMETIC = {0, 1, 2, 3, 4, 1.5, 6, 12, 2.5, 5, 10, 60}


def test_no_tuning_number_is_written_inline():
    inline = [
        f"{path.relative_to(ROOT)}:{node.lineno}: {node.value}"
        for path in (ROOT / "greentrain/control").rglob("*.py")
        for function in ast.walk(ast.parse(path.read_text()))
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
        if isinstance(node, ast.Constant) and type(node.value) in (int, float)
        if node.value not in ARITHMETIC and 1e-6 < node.value < 1e9  # beyond: against overflow
    ]
    assert inline == []

"""The benchmarks aren't run here, but what they import from everlearn must exist."""

import ast
import pkgutil
from pathlib import Path

import pytest

SCRIPTS = sorted(Path(__file__).parents[1].glob("benchmarks/*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_benchmark_imports_exist(script):
    missing = [
        f"{node.module}.{alias.name}"
        for node in ast.walk(ast.parse(script.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("everlearn")
        for alias in node.names
        if not hasattr(pkgutil.resolve_name(node.module), alias.name)
    ]
    assert missing == []

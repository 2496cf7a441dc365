import ast
from pathlib import Path

import everlearn

# From the top down, as docs/architecture.md lists them.
LAYERS = [
    {"cli"},
    {"experiments", "serving", "auditing", "reports", "model_import", "plotting"},
    {
        "model",
        "onnx_export",
        "task_operations",
        "class_operations",
        "onnx_int8",
        "onnx_model",
        "classifier",
    },
    {"training"},
    {"methods", "inference", "model_state"},
    {"network", "storage", "losses"},
    {"data", "results"},
    {"config", "errors", "progress", "utils"},
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def test_imports_point_downward():
    root = Path(everlearn.__file__).parent
    upward_imports = []
    for file in set(root.rglob("*.py")) - set(root.glob("__*__.py")):
        layer = file.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("everlearn"):
                for alias in node.names:
                    imported = f"{node.module}.{alias.name}".split(".")[1]
                    if DEPTHS[imported] < DEPTHS[layer]:
                        upward_imports.append((file.name, node.module))
    assert upward_imports == []

"""The package is a stack of layers: a module imports only its own layer and those below, and never in a circle."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# From the bottom up.
LAYERS = [
    "_native descriptors errors limits notes text units version",
    "io",
    "settings",
    "planning",
    "families",
    "structure",
    "quant",
    "consumers",
    "formats",
    "pipeline",
    "lora",
    "run",
    "arguments",
    "verify",
    "api",
    "calls",
    "lazy_tensors",
    "blocks loading pretrained ops registration",
    "__init__",
    "integrations bench",
    "cli",
    "__main__",
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer.split()}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in (ROOT / "fastconv").rglob("*.py*") if path.suffix in (".py", ".pyi")}


def imports_of(path):
    """Also those inside functions."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            submodules = [f"{node.module}.{alias.name}" for alias in node.names]
            found |= {name if name in MODULES else node.module for name in submodules}
    return found & MODULES.keys()


GRAPH = {name: imports_of(path) for name, path in MODULES.items()}


def height(module):
    return HEIGHT[f"{module}.__init__".split(".")[1]]


def test_no_module_imports_a_layer_above_its_own():
    upward = [(module, other) for module in GRAPH for other in GRAPH[module] if height(other) > height(module)]
    assert upward == []


def test_imports_form_no_circle():
    assert set(TopologicalSorter(GRAPH).static_order()) == set(MODULES)

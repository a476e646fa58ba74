"""PyTorch's private names change between releases, so each is used in an `internals.py` and nowhere else."""

import ast
from pathlib import Path

import pytest

import tracer

PACKAGE = Path(tracer.__file__).parent
OF_PYTHON = {"_getframe", "_replace", "_asdict", "_fields", "_make"}
OF_OUR_OWN = {"_kernel"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in {"_", *OF_PYTHON, *OF_OUR_OWN}


def private_names(source):
    """Those that the code imports, or reaches on any object but `self` or `cls`, also through `getattr`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) not in ("self", "cls"):
            names = [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            names = ".".join(paths).split(".")
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(
            ("attr", "attrgetter", "methodcaller", ".get")
        ):
            names = [arg.value for arg in node.args if isinstance(getattr(arg, "value", None), str)]
        elif isinstance(node, ast.Constant) and str(node.value).startswith("torch."):
            names = node.value.split(".")
        else:
            continue
        yield from filter(is_private, names)


def uses_torch(path):
    source = path.read_text()
    return "torch" in path.relative_to(PACKAGE).parts or any(
        mark in source for mark in ("import torch", "from torch", '"torch')
    )


def test_no_private_name_of_torch_is_used_outside_internals():
    files = [path for path in PACKAGE.rglob("*.py") if path.name != "internals.py" and uses_torch(path)]
    found = {str(path.relative_to(PACKAGE)): sorted(set(private_names(path.read_text()))) for path in files}
    assert len(found) > 50
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("tensor._base", "_base"),
        ("self.tensor._version", "_version"),
        ("import torch._dynamo", "_dynamo"),
        ("from torch.utils._pytree import tree_map", "_pytree"),
        ("from torch import _C", "_C"),
        ("getattr(tensor, '_local_tensor', None)", "_local_tensor"),
        ("sys.modules['torch._dynamo']", "_dynamo"),
    ],
)
def test_each_way_to_reach_a_private_name_is_found(source, name):
    assert list(private_names(source)) == [name]

"""The rules that the layout of python/ckpt must keep."""

import ast
import importlib.util
import pickle
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch
from torch import nn

import ckpt
import ckpt.dcp
from ckpt._encoding import tensors

SOURCE = Path(__file__).parents[2] / "python" / "ckpt"

# A module or subpackage may import only from itself and from earlier rows.
ROWS = [
    ["_core", "_types"],
    ["_arguments", "_cuda", "_data", "_distributed", "_versions"],
    ["_encoding", "_training"],
    ["_checkpoint", "_state"],
    ["_resumes", "_store"],
    ["_health", "_manager", "_one_call"],
    ["_dcp_writer", "_framework", "_lightning_import"],
    ["_dcp_reader", "_huggingface_train", "_lightning_fit"],
    ["__init__", "dcp", "huggingface", "lightning"],
]


def parts_imported_by(path: Path) -> Iterator[str]:
    """Yields the top-level modules and subpackages of ckpt that the file imports, also within functions."""
    package = ".".join(path.relative_to(SOURCE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        prefix = []
        if isinstance(node, ast.ImportFrom):
            prefix = importlib.util.resolve_name("." * node.level + (node.module or ""), package).split(".")
        for alias in node.names:
            top, *rest = prefix + alias.name.split(".")
            if top == "ckpt":
                yield rest[0] if rest else "__init__"


def test_imports_point_one_way() -> None:
    row_of = {name: index for index, row in enumerate(ROWS) for name in row}
    imports = {
        (path.relative_to(SOURCE).parts[0].removesuffix(".py"), imported)
        for path in SOURCE.rglob("*.py")
        for imported in parts_imported_by(path)
    }
    assert {name for pair in imports for name in pair} == row_of.keys()
    assert [
        (user, used) for user, used in sorted(imports) if user != used and row_of[used] >= row_of[user]
    ] == []


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["ckpt.dcp", "ckpt.huggingface", "ckpt.lightning"])
def test_a_public_module_shows_none_of_our_helpers(name: str) -> None:
    module = importlib.import_module(name)
    ours = {
        key
        for key, it in vars(module).items()
        if not key.startswith("_")
        and getattr(it, "__module__", getattr(it, "__name__", "")).startswith("ckpt")
    }
    assert ours == set(module.__all__)


# A pickle names a class or function by the module that defined it when the pickle was written.
RELEASED_MODULES = {
    "ckpt._types": [
        "Advice",
        "CheckpointInfo",
        "Error",
        "HealthReport",
        "MicroBatch",
        "Progress",
        "PruneReport",
        "RollbackReport",
        "Tagged",
        "GpuProcess",
        "GpuReading",
        "HostReading",
        "PruneDecision",
    ],
    "ckpt._manager": ["Manager"],
    "ckpt._store": ["Checkpoint", "Store"],
    "ckpt._one_call": ["load", "save"],
    "ckpt._health": ["read_health"],
    "ckpt._dcp_reader": ["StorageReader"],
    "ckpt._dcp_writer": ["StorageWriter"],
}


@pytest.mark.parametrize("module", RELEASED_MODULES)
def test_names_in_released_pickles_still_load(module: str) -> None:
    public = vars(ckpt) | vars(ckpt.dcp)
    for name in RELEASED_MODULES[module]:
        loaded = pickle.loads(f"c{module}\n{name}\n.".encode())
        assert loaded.__name__ == name
        assert public.get(name, loaded) is loaded


def test_the_extension_views_the_same_tensors_as_the_package() -> None:
    """The Viewer repeats the conditions of is_viewable for speed, so the two could drift apart."""
    dense, complex_ = torch.ones(2, 3), torch.ones(2, dtype=torch.complex64)
    for tensor in (
        dense,
        dense.T,
        nn.Parameter(dense),
        dense.to("meta"),
        dense.to_sparse(),
        dense.to_sparse_csr(),
        dense.to_mkldnn() if torch.backends.mkldnn.is_available() else dense,
        torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8),
        torch.nested.nested_tensor([dense, dense[:1]]),
        complex_.conj(),
        complex_.conj().imag,
    ):
        assert (tensors.VIEWER.view(tensor) is not None) == tensors.is_viewable(tensor), tensor

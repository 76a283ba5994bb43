"""A cached kernel is recompiled when, and only when, one of its code or constant dependencies changes."""

import importlib
import sys

import pytest

MODULE_SOURCES = {
    "__init__": "",
    "constants": "OFFSET = 100\nSCALE = 1000\nUNUSED = 0\n",
    "intrinsics": """
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

@intrinsic
def get_base(_):
    return types.int64(), lambda *_: ir.IntType(64)(10000)
""",
    "helpers": """
from distfactor.kernels.jit import jit_inline
from .constants import OFFSET
from .intrinsics import get_base

@jit_inline
def add_offsets(x, step=10):
    return x + 1 + step + OFFSET + get_base()
""",
    "kernels": """
from distfactor.kernels.jit import jit_kernel
from . import constants
from .helpers import add_offsets

@jit_kernel
def compute_total(x):
    return add_offsets(x) + constants.SCALE
""",
}


@pytest.fixture
def package_directory(tmp_path, monkeypatch):
    """The directory of an importable package of `MODULE_SOURCES`, with its Numba cache in `tmp_path`."""
    directory = tmp_path / "upgraded_package"
    directory.mkdir()
    for name, source in MODULE_SOURCES.items():
        (directory / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.setattr("numba.core.config.CACHE_DIR", str(tmp_path / "cache"))
    return directory


def import_kernel():
    """Import the package from its files, as a new process would, and return its kernel."""
    for name in [name for name in sys.modules if name.startswith("upgraded_package")]:
        del sys.modules[name]
    return importlib.import_module("upgraded_package.kernels").compute_total


def replace_text(path, old_text, new_text):
    """Replace every occurrence of `old_text` with `new_text` in the file `path`."""
    path.write_text(path.read_text().replace(old_text, new_text))


@pytest.mark.parametrize(
    ("module", "old", "new", "expected"),
    [
        ("helpers", "x + 1", "x + 2", 11112),
        ("helpers", "step=10", "step=20", 11121),
        ("constants", "OFFSET = 100", "OFFSET = 200", 11211),
        ("constants", "SCALE = 1000", "SCALE = 2000", 12111),
        ("intrinsics", "10000", "20000", 21111),
    ],
)
def test_kernel_is_recompiled_after_dependency_changes(package_directory, tmp_path, module, old, new, expected):
    assert import_kernel()(0) == 11111
    replace_text(package_directory / f"{module}.py", old, new)
    assert import_kernel()(0) == expected
    assert len(list(tmp_path.glob("cache/*/*.nbc"))) == 1


def test_kernel_cache_is_reused_after_unrelated_change(package_directory):
    import_kernel()(0)
    replace_text(package_directory / "constants.py", "UNUSED = 0", "UNUSED = 1")
    kernel = import_kernel()
    assert kernel(0) == 11111
    assert kernel.stats.cache_hits and not kernel.stats.cache_misses


def test_kernel_imported_before_upgrade_is_not_cached_for_new_version(package_directory):
    old_kernel = import_kernel()
    replace_text(package_directory / "helpers.py", "x + 1", "x + 2")
    assert old_kernel(0) == 11111
    assert import_kernel()(0) == 11112

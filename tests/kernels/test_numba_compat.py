"""Contract tests for the undocumented Numba API in `kernels.numba_compat`. Each message names the broken assumption."""

import ast
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numba
import pytest
from llvmlite import ir
from numba.extending import models, register_model

import distfactor
from distfactor.kernels import numba_compat

MODULE_SOURCE = """
import numba
import numpy as np

@numba.njit(cache=True)
def count_elements(size):
    return np.empty(size).size
"""
LOAD_PROGRAM = """
import sys
from distfactor.kernels import numba_compat
from example_module import count_elements

numba_compat.skip_compiler_import(count_elements)
print(count_elements(3), "numba.np.linalg" in sys.modules)
"""
DOCUMENTED_IMPORTS = {"numba", "numba.types", "numba.extending", "numba.core.event"}


@pytest.fixture
def module_path(tmp_path, monkeypatch):
    """The path of a module with one cached Numba function, whose cache is in `tmp_path`."""
    monkeypatch.setattr("numba.core.config.CACHE_DIR", str(tmp_path / "cache"))
    path = tmp_path / "example_module.py"
    path.write_text(MODULE_SOURCE)
    return path


def load_dispatcher(module_path):
    """Execute the module at `module_path`, and return a new dispatcher for its function."""
    return runpy.run_path(str(module_path), run_name="__main__")["count_elements"]


def list_cache_files(module_path):
    """Return the sorted paths of the Numba index and data files of the module at `module_path`."""
    return sorted(module_path.parent.glob("cache/**/*.nb[ic]"))


def test_skip_compiler_import_compiles_and_then_loads_without_compiler(module_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(module_path.parent / "cache")}
    command = [sys.executable, "-c", f"import sys; sys.path.append({str(module_path.parent)!r})\n{LOAD_PROGRAM}"]

    cold_run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert cold_run.returncode == 0, f"compiling no longer works with a targetctx subtarget:\n{cold_run.stderr}"
    assert cold_run.stdout.split() == ["3", "True"], "compiling no longer imports numba.np.linalg; update this test"

    warm_run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert warm_run.returncode == 0, f"cached code now needs more than rtsys.initialize:\n{warm_run.stderr}"
    assert warm_run.stdout.split() == ["3", "False"], "a cache read imports the compiler outside targetctx.refresh"


def test_compile_function_is_called_once_per_signature_and_encloses_cache_access(module_path):
    dispatcher = load_dispatcher(module_path)
    compile_signature = numba_compat.get_compile_function(dispatcher)
    file_counts = []

    def compile_and_count_files(signature):
        """Compile `signature`, appending the cache file counts before and after to `file_counts`."""
        file_counts.append(len(list_cache_files(module_path)))
        entry_point = compile_signature(signature)
        file_counts.append(len(list_cache_files(module_path)))
        return entry_point

    numba_compat.set_compile_function(dispatcher, compile_and_count_files)
    assert [dispatcher(3), dispatcher(4)] == [3, 4]
    assert len(file_counts) == 2, "a dispatcher no longer calls its `compile` attribute once for a new signature"
    assert file_counts == [0, 2], "the cache's index and data files are no longer written within `compile`"


def test_cache_files_have_reported_directory_and_base_name(module_path):
    dispatcher = load_dispatcher(module_path)
    dispatcher(3)
    pattern = f"{numba_compat.get_cache_base_name(dispatcher)}.*"
    actual = sorted(numba_compat.get_cache_directory(dispatcher).glob(pattern))
    assert actual and actual == list_cache_files(module_path), "cache files are not at cache_path/filename_base.*"


def test_set_cache_name_redirects_cache_writes_and_reads(module_path):
    writer = load_dispatcher(module_path)
    index_path = numba_compat.set_cache_name(writer, "renamed")
    writer(3)
    assert index_path.exists(), "IndexDataCacheFile._index_path is no longer the index file"
    names = {path.name.partition(".")[0] for path in list_cache_files(module_path)}
    assert names == {"renamed"}, "the cache no longer writes through _cache._cache_file"

    reader = load_dispatcher(module_path)
    numba_compat.set_cache_name(reader, "renamed")
    reader(3)
    assert reader.stats.cache_hits, "the cache no longer reads through _cache._cache_file"


def test_source_stamp_is_content_hash_at_decoration(module_path):
    dispatcher = load_dispatcher(module_path)
    original_stamp = numba_compat.get_source_stamp(dispatcher)
    assert isinstance(original_stamp, bytes), "_source_stamp is no longer bytes"
    module_path.write_text(MODULE_SOURCE + "# modified\n")
    assert numba_compat.get_source_stamp(dispatcher) == original_stamp, "_source_stamp is now computed lazily"
    modified_stamp = numba_compat.get_source_stamp(load_dispatcher(module_path))
    assert modified_stamp != original_stamp, "_source_stamp no longer depends on the source file"


def test_get_compile_options_returns_decorator_arguments():
    options = numba_compat.get_compile_options(numba.njit(fastmath=True)(lambda: 0))
    assert options and options.get("fastmath"), "Dispatcher.targetoptions no longer has the decorator's options"
    assert numba_compat.get_compile_options(len) is None


def test_function_without_wrappers_is_callable_only_from_compiled_code():
    increment = numba.njit(lambda x: x + 1)
    numba_compat.omit_c_wrapper(increment)
    numba_compat.omit_python_wrapper(increment)
    assert numba.njit(lambda x: 2 * increment(x))(1) == 4
    (llvm_ir,) = increment.inspect_llvm().values()
    assert "cpython" not in llvm_ir and "cfunc." not in llvm_ir, "targetoptions no longer disables the wrappers"
    with pytest.raises(TypeError, match="only from a kernel"):
        increment(1)


def test_get_data_model_returns_registered_model():
    class ExampleType(numba.types.Type):
        pass

    class ExampleModel(models.OpaqueModel):
        pass

    assert numba_compat.get_data_model(ExampleType) is None
    register_model(ExampleType)(ExampleModel)
    actual = numba_compat.get_data_model(ExampleType)
    assert actual is ExampleModel, "register_model no longer stores the model in default_manager._handlers"


def test_declare_llvm_function_reuses_existing_declaration():
    module = ir.Module()
    function_type = ir.FunctionType(ir.VoidType(), [])
    function = numba_compat.declare_llvm_function(module, function_type, "example")
    assert function.name == "example" and function.is_declaration, "get_or_insert_function changed its arguments"
    assert numba_compat.declare_llvm_function(module, function_type, "example") is function


def iter_imported_names(path):
    """Yield the dotted name of everything that the module at `path` imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_numba_internals_are_imported_only_by_numba_compat():
    violations = [
        f"{path.name}: {name}"
        for path in Path(distfactor.__file__).parent.rglob("*.py")
        if path.name != "numba_compat.py"
        for name in iter_imported_names(path)
        if name.partition(".")[0] == "numba" and DOCUMENTED_IMPORTS.isdisjoint({name, name.rpartition(".")[0]})
    ]
    assert not violations

"""Wrappers for every undocumented Numba API that distfactor uses.

Each function states its assumptions, and has a contract test in tests/kernels/test_numba_compat.py.
Run those tests before raising the upper bound on Numba in pyproject.toml.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from numba.core import cgutils
from numba.core.caching import IndexDataCacheFile
from numba.core.datamodel import default_manager
from numba.core.registry import CPUDispatcher
from numba.core.runtime import rtsys


class _KernelOnlyDispatcher(CPUDispatcher):
    """A dispatcher without a Python wrapper, on which a call from Python would dereference a null pointer."""

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{self.__name__} can be called only from a kernel. From Python, call {self.__name__}.py_func.")


def omit_c_wrapper(dispatcher: Any) -> None:
    """Make `dispatcher` compile no wrapper for calls through a function pointer, which shortens compilation.

    Assumes that `targetoptions` is read at compile time.
    """
    dispatcher.targetoptions["no_cfunc_wrapper"] = True


def omit_python_wrapper(dispatcher: Any) -> None:
    """Like `omit_c_wrapper`, for calls from Python, which then raise `TypeError`."""
    dispatcher.targetoptions["no_cpython_wrapper"] = True
    dispatcher.__class__ = _KernelOnlyDispatcher


def skip_compiler_import(dispatcher: Any) -> None:
    """Make `dispatcher` load cached machine code without the slow import of Numba's entire compiler.

    Assumes that the import is triggered by `targetctx.refresh()` before each cache read, that cached code needs only
    `rtsys.initialize`, and that compilation refreshes the shared context, which this function does not modify.
    """
    context = dispatcher.targetctx
    dispatcher.targetctx = context.subtarget(refresh=functools.partial(rtsys.initialize, context))


def get_compile_function(dispatcher: Any) -> Callable[[Any], Any]:
    """Return the function that compiles one signature for `dispatcher`, or loads it from the cache."""
    return dispatcher.compile


def set_compile_function(dispatcher: Any, compile_function: Callable[[Any], Any]) -> None:
    """Make `dispatcher` call `compile_function` for each new signature.

    Assumes that the dispatcher looks up `compile` on the instance, and accesses its cache only within that call.
    """
    dispatcher.compile = compile_function


def get_compile_options(function: Any) -> dict[str, Any] | None:
    """Return the options that affect the machine code of `function`, or None if it is not a Numba dispatcher."""
    options = getattr(function, "targetoptions", None)
    return options and {name: value for name, value in options.items() if not name.endswith("_wrapper")}


def get_data_model(numba_type: type) -> type | None:
    """Return the class that `register_model` associated with `numba_type`, or None."""
    return default_manager._handlers.get(numba_type)


def get_cache_directory(dispatcher: Any) -> Path:
    """Return the directory that contains the cache files of `dispatcher`."""
    return Path(dispatcher._cache.cache_path)


def get_cache_base_name(dispatcher: Any) -> str:
    """Return the common prefix of the cache file names of `dispatcher`, without the dot that follows it."""
    return dispatcher._cache._impl.filename_base


def get_source_stamp(dispatcher: Any) -> bytes:
    """Return Numba's hash of the source file of `dispatcher`, assumed to be computed at decoration time."""
    return dispatcher._cache._cache_file._source_stamp


def set_cache_name(dispatcher: Any, name: str) -> Path:
    """Make `dispatcher` use cache files whose names start with `name`, and return the path of their index file."""
    cache = dispatcher._cache
    cache._cache_file = IndexDataCacheFile(cache.cache_path, name, get_source_stamp(dispatcher))
    return Path(cache._cache_file._index_path)


def declare_llvm_function(module: Any, function_type: Any, name: str) -> Any:
    """Return the function `name` of the LLVM `module`, first declaring it with `function_type` if it is absent."""
    return cgutils.get_or_insert_function(module, function_type, name)

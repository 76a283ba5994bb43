"""Numba decorators for kernels, which release the GIL, and are compiled once and cached on disk."""

import functools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import locket
import numba
from numba.core import event

from .. import numba_compat
from .kernel_cache import key_cache_by_dependencies

_log = logging.getLogger("distfactor")
_compile_lock = threading.RLock()


def jit_inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a `function` that only kernels call. It is inlined into each caller, so it needs no cache entry."""
    dispatcher = numba.njit(nogil=True, error_model="numpy", forceinline=True)(function)
    numba_compat.omit_c_wrapper(dispatcher)
    numba_compat.omit_python_wrapper(dispatcher)
    return dispatcher


def jit_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `function` so that its first call compiles it, or loads it from the disk cache.

    A kernel may call `jit_inline` functions, but not other kernels.
    """
    dispatcher = numba.njit(nogil=True, cache=True, error_model="numpy")(function)
    numba_compat.omit_c_wrapper(dispatcher)
    numba_compat.skip_compiler_import(dispatcher)
    compile_signature = numba_compat.get_compile_function(dispatcher)
    key_cache_once = functools.cache(functools.partial(key_cache_by_dependencies, dispatcher))

    def compile_with_lock(signature: Any) -> Any:
        """Compile `signature`, or load it from the cache, under the thread lock and the kernel's file lock."""
        # Two processes that add different signatures to one Numba cache can overwrite each other's code.
        lock_name = f"{function.__module__}.{function.__name__}.lock"
        file_lock = locket.lock_file(str(numba_compat.get_cache_directory(dispatcher) / lock_name))
        with _compile_lock, file_lock, event.install_listener("numba:compile", _CompileListener()):
            key_cache_once()
            return compile_signature(signature)

    def compile_in_thread(signature: Any) -> Any:
        """Compile `signature`, or load it from the cache, on a new thread, and return its entry point."""
        # In the main thread, KeyboardInterrupt would be raised in an LLVM callback, which prints and suppresses it.
        with ThreadPoolExecutor(1, "distfactor-compile") as pool:
            return pool.submit(compile_with_lock, signature).result()

    numba_compat.set_compile_function(dispatcher, compile_in_thread)
    return dispatcher


class _CompileListener(event.Listener):
    """Logs a notice when Numba starts compiling. A cache hit does not trigger it."""

    def on_start(self, _: Any) -> None:
        _log_compile_notice()

    def on_end(self, _: Any) -> None:
        pass


@functools.cache
def _log_compile_notice() -> None:
    """Log, once for each process, that kernels are being compiled."""
    _log.warning("Compiling kernels for this machine. This takes several seconds, and later runs reuse them.")

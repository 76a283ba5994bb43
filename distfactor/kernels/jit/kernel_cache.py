"""Keys Numba's disk cache by a digest of each kernel's transitive code and constant dependencies.

Numba's own key covers only the kernel's file, although inlined functions, intrinsics and constants from other
modules are compiled in. The digest here covers the loaded objects, not their files: an upgrade may replace the files
while a process is running, and that process would then store old machine code under the new key.
"""

from collections.abc import Iterator
from enum import Enum
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from .. import numba_compat

_SCALAR_TYPES = (bool, int, float, complex, str, bytes, type(None), slice, range, Enum, np.generic, np.dtype)


def key_cache_by_dependencies(dispatcher: Any) -> None:
    """Name the cache files of `dispatcher` by the digest of its dependencies, and delete those of other digests.

    The kernel's file lock must be held, and its module must be fully imported. The digest is in the file
    names because Numba writes the index before the data: a crash between the two writes would leave a new
    index that refers to stale data.
    """
    base_name = numba_compat.get_cache_base_name(dispatcher)
    digest = compute_digest(dispatcher, numba_compat.get_source_stamp(dispatcher))
    index_path = numba_compat.set_cache_name(dispatcher, f"{base_name}.{digest}")
    if not index_path.exists():
        for stale_path in numba_compat.get_cache_directory(dispatcher).glob(f"{base_name}.*"):
            stale_path.unlink(missing_ok=True)


def compute_digest(dispatcher: Any, source_stamp: bytes = b"") -> str:
    """Hash `source_stamp`, the kernel `dispatcher`, and its transitive code and constant dependencies."""
    package = dispatcher.__module__.partition(".")[0]
    walker = _DependencyWalker({package, __name__.partition(".")[0]})
    return xxh3_64_hexdigest(source_stamp + "\n".join(walker.describe_value(dispatcher)).encode())


class _DependencyWalker:
    """Serializes objects to text that is identical in every process. Objects outside `packages` are only named."""

    def __init__(self, packages: set[str]) -> None:
        self._packages = packages
        self._visited: set[Any] = set()

    def describe_value(self, value: Any, attribute_names: tuple[str, ...] = ()) -> Iterator[str]:
        """Yield lines that identify `value` and its dependencies.

        If `value` is a module, only its `attribute_names`, which the referring code may look up, are included.
        """
        if isinstance(value, _SCALAR_TYPES):
            yield repr(value)
        elif isinstance(value, np.ndarray):
            yield f"{value.dtype} {value.shape} {xxh3_64_hexdigest(value.tobytes())}"
        elif isinstance(value, tuple | list | dict):
            yield f"{getattr(value, '_fields', '')} {len(value)}"
            for item in value.items() if isinstance(value, dict) else value:
                yield from self.describe_value(item)
        elif isinstance(value, set | frozenset):
            yield from sorted(" ".join(self.describe_value(item)) for item in value)
        elif isinstance(value, CodeType):
            yield f"{value.co_code.hex()} {value.co_names} {value.co_varnames} {value.co_exceptiontable.hex()}"
            yield from self.describe_value(value.co_consts)
        elif isinstance(value, ModuleType):
            yield f"{value.__name__} {vars(value).get('__version__', '')}"
            if self._should_describe_members(value.__name__, (value, attribute_names)):
                yield from self._describe_names(vars(value), attribute_names)
        elif isinstance(value, FunctionType | type):
            yield f"{value.__module__}.{value.__qualname__}"
            if self._should_describe_members(value.__module__, value):
                yield from self._describe_class(value) if isinstance(value, type) else self._describe_function(value)
        elif function := getattr(value, "__wrapped__", None):  # a dispatcher, an intrinsic or a decorated function
            yield from self.describe_value((function, numba_compat.get_compile_options(value)))
        else:  # a ufunc, a builtin or a Numba type
            yield f"{type(value).__qualname__} {getattr(value, '__name__', None) or getattr(value, 'name', '')}"

    def _should_describe_members(self, module_name: str, key: Any) -> bool:
        """Return whether `key` is unvisited and `module_name` is in a tracked package, and mark `key` as visited."""
        if module_name.partition(".")[0] not in self._packages or key in self._visited:
            return False
        self._visited.add(key)
        return True

    def _describe_function(self, function: FunctionType) -> Iterator[str]:
        """Yield the description of the code, defaults, closure and referenced globals of `function`."""
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        yield from self.describe_value((function.__code__, function.__defaults__, function.__kwdefaults__, closure))
        names = tuple(dict.fromkeys(_iter_names(function.__code__)))
        yield from self._describe_names(function.__globals__, names)

    def _describe_class(self, cls: type) -> Iterator[str]:
        """Yield the description of the bases, fields, methods and Numba data model of `cls`."""
        yield from self.describe_value((cls.__bases__, getattr(cls, "_fields", None)))
        yield from self.describe_value([member for member in vars(cls).values() if isinstance(member, FunctionType)])
        # A Numba type gets its memory layout from a registered model, to which no code refers by name.
        if data_model := numba_compat.get_data_model(cls):
            yield from self.describe_value(data_model)

    def _describe_names(self, namespace: dict[str, Any], names: tuple[str, ...]) -> Iterator[str]:
        """Yield the description of each of `names` that is defined in `namespace`."""
        for name in names:
            if name in namespace:
                yield name
                yield from self.describe_value(namespace[name], names)


def _iter_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that `code` and its nested functions use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_names(constant)

"""Runs the Numba functions of the `sparse` library as plain Python.

That library has no disk cache, so each process would compile them, which takes far longer than interpreting them on
the matrices of the tests. The manual's examples and `pytest --exhaustive` use the compiled functions.
"""

import inspect
from types import SimpleNamespace


def interpret_sparse_kernels(set_attribute=setattr):
    """Replace the kernels for indexing, reducing and combining `sparse.COO` arrays, by calling `set_attribute`."""
    import numba
    from sparse.numba_backend import _common, _umath
    from sparse.numba_backend._coo import core, indexing

    for module in (core, indexing, _umath):
        for name, value in list(vars(module).items()):
            if hasattr(value, "py_func"):
                set_attribute(module, name, value.py_func)
    set_attribute(_common, "nan_check", inspect.unwrap(_common.nan_check))
    # Each method of a typed list is compiled too.
    typed_module = SimpleNamespace(List=SimpleNamespace(empty_list=lambda _: []))
    set_attribute(indexing, "numba", SimpleNamespace(typed=typed_module, types=numba.types))

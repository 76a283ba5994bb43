"""Numba and NumPy routines that operate on one in-memory block, without file access or Dask."""

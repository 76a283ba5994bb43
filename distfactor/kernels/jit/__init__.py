"""Just-in-time compilation of kernels, and the disk cache of their machine code."""

from .decorators import jit_inline, jit_kernel

__all__ = ["jit_inline", "jit_kernel"]

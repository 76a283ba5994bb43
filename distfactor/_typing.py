"""Type aliases shared by all layers."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]

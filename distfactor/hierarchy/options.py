"""The validated options of `hvsp`, and the size and depth limits of its recursion."""

from dataclasses import dataclass
from typing import Any, Literal

from ..errors import InputError
from ..options import check_fraction, check_integer

Granularity = Literal["auto", "coarse", "fine"]
SplitName = Literal["hvsp", "raw", "hcd-sign", "hcd-spec"]
StopName = Literal["bethe-hessian", "non-backtracking", "ecv", "depth"]

TYPICAL_PASS_COUNT = 50  # the passes that finding the communities takes, for the estimate of progress
DEFAULT_MIN_SIZE = 25
MAX_DEPTH = 256  # each level adds a column to the node table
MAX_UNSPLIT_SIZE = 8  # a subgraph with at most this many non-isolated nodes is never split


@dataclass(frozen=True)
class HVSPOptions:
    """The options of `hvsp` that determine the tree. Construction checks their ranges."""

    split: SplitName
    stop: StopName
    depth: int | None
    min_size: int
    regularize: bool
    refine: bool
    tol: float
    max_passes: int
    random_state: int
    granularity: Granularity | None = None  # None selects the recursion
    is_assortative: bool = False  # whether to ignore structure in which two sides link mainly to each other

    def __post_init__(self) -> None:
        if self.depth is not None:
            check_integer("depth", self.depth, minimum=0, maximum=MAX_DEPTH)
        elif self.stop == "depth":
            raise InputError("stop='depth' needs a depth, but depth is None. Pass one, such as --depth 4.")
        check_integer("min_size", self.min_size)
        if self.regularize and not self.split.startswith("hcd"):
            raise InputError(
                f"regularize cannot be combined with split={self.split!r}. Pass --split hcd-sign or --split hcd-spec."
            )
        check_fraction("tol", self.tol)
        check_integer("max_passes", self.max_passes)
        check_integer("random_state", self.random_state, minimum=0)

    def get_stop_reason(self, size: int, level: int) -> str | None:
        """Return "size" or "depth" if that limit makes a subgraph of `size` nodes at `level` a leaf, else None."""
        if size <= MAX_UNSPLIT_SIZE or size < 2 * self.min_size + (level > 0):
            return "size"
        max_depth = MAX_DEPTH if self.depth is None else self.depth
        return "depth" if level >= max_depth else None

    def to_json(self) -> dict[str, Any]:
        """Return the `options` object of `summary.json`. Its keys are part of the stored format."""
        if self.granularity:
            names = ("granularity", "tol", "max_passes", "random_state")
            return {name: getattr(self, name) for name in names}
        return {
            "split": self.split,
            "stop": self.stop,
            "depth": self.depth,
            "min_size": self.min_size,
            "regularize": self.regularize,
            "refine": self.refine,
            "tol": self.tol,
            "max_passes": self.max_passes,
            "random_state": self.random_state,
        }

"""The documented limits on the input. Input that exceeds a limit is rejected."""

from .errors import InputError

MAX_NODES = 2_000_000_000  # the maximum node count of each axis, so that 32 bits index rows and columns together
MAX_EDGES = 500_000_000_000
MAX_ID_BYTES = 65_536  # the maximum length of one node id
MAX_WEIGHT = 1e60  # the maximum magnitude of an edge weight; the solvers' fourth powers must not overflow
MAX_RANK = 1024


def check_limit(count: int, limit: int, unit: str) -> None:
    """Raise `InputError` if `count` exceeds `limit`. `unit` is a plural noun for the message, such as "nodes"."""
    if count > limit:
        raise InputError(f"The input has {count:,} {unit}, above the limit of {limit:,}. Filter or split the input.")

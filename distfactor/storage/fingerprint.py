"""Content fingerprints."""

import json
from typing import Any

from xxhash import xxh3_128_hexdigest


def compute_fingerprint(*values: Any) -> str:
    """Return a 128-bit hexadecimal hash of `values` that is the same in every process.

    A value that JSON cannot serialize is hashed by its `repr`, so renaming its class or fields changes the fingerprint.
    """
    return xxh3_128_hexdigest(json.dumps(values, sort_keys=True, default=repr).encode())

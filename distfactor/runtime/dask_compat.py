"""The undocumented `distributed` API that layers below the engine use. Each assumption has a contract test."""

import sys
from typing import Any


def get_pending_future_states() -> list[Any]:
    """Return the state objects of the default client's pending futures, or an empty list if there is no client.

    Unlike a `Future`, a state object does not keep its task alive. This function never imports `distributed`.
    """
    try:
        client = sys.modules["distributed"].default_client()
    except KeyError, ValueError:
        return []
    return [state for state in list(client.futures.values()) if is_future_pending(state)]


def is_future_pending(state: Any) -> bool:
    """Return whether the task of `state`, from `get_pending_future_states`, is neither finished nor cancelled."""
    return bool(state.status == "pending")

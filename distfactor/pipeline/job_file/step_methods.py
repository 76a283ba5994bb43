"""The methods that can be a step of a job."""

from collections.abc import Callable
from typing import Any, cast

from ... import hooks

# The public function of each method, by the name of the method's command.
METHOD_FUNCTIONS = {
    "vsp": "vsp",
    "hvsp": "hvsp",
    "svd": "svd",
    "hitting-times": "hitting_times",
    "local": "local_community",
    "sparse-pca": "sparse_pca",
    "euspca": "euspca",
}


def resolve_method(command_name: str) -> Callable[..., Any]:
    """Return the public function that the command `command_name` runs, and import its module if necessary."""
    return cast(Callable[..., Any], hooks.find_public_class(METHOD_FUNCTIONS[command_name]))

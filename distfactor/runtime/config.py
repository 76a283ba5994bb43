"""Settings, stored in Dask's configuration under the key `distfactor`."""

from typing import Any

import dask.config
from dask.utils import parse_bytes

from ..errors import InputError
from .system_memory import get_system_memory_limit

_DEFAULT_SETTINGS: dict[str, Any] = {
    # The directory for tiles, checkpoints and unsaved results. None means the system's temporary directory.
    "work-dir": None,
    # The memory limit of in-process runs. None means the minimum of physical memory, the cgroup limits and RLIMIT_RSS.
    "memory-limit": None,
    # The thread count of in-process runs. None means one thread for each core that this process may use.
    "threads": None,
    # The minimum interval between checkpoints, in seconds.
    "checkpoint-seconds": 5.0,
    # The seconds that a run waits while no worker is available, or the scheduler does not respond, before it fails.
    "worker-timeout": 120.0,
    # The height and width of a tile, in rows. If set, graphs of any size run on the cluster. None means automatic.
    "bucket-rows": None,
}


def configure(**settings: Any) -> Any:
    """Change settings permanently or, as a context manager, until the `with` block exits.

    Args:
        **settings: Any of `work_dir`, `memory_limit`, `threads`, `checkpoint_seconds`, `worker_timeout` and
            `bucket_rows`.
    """
    hyphenated_settings = {name.replace("_", "-"): value for name, value in settings.items()}
    if unknown_names := sorted(set(hyphenated_settings) - set(_DEFAULT_SETTINGS)):
        raise InputError(f"Unknown setting {unknown_names[0]!r}. The settings are: {', '.join(_DEFAULT_SETTINGS)}.")
    return dask.config.set({f"distfactor.{name}": value for name, value in hyphenated_settings.items()})


def get_setting(name: str) -> Any:
    """Return the value of the setting `name`, which is spelled with hyphens, or its default."""
    return dask.config.get(f"distfactor.{name}", _DEFAULT_SETTINGS[name])


def parse_byte_count(size: str | int) -> int:
    """Convert `size`, such as "2GB", to a number of bytes."""
    try:
        return int(parse_bytes(size))
    except ValueError:
        raise InputError(f"{size!r} is not a valid memory size. Pass a size such as 2GB or 500MiB.") from None


def get_local_memory_limit() -> int:
    """Return the memory limit of an in-process run, in bytes."""
    limit = get_setting("memory-limit")
    return parse_byte_count(limit) if limit else get_system_memory_limit()


def get_local_thread_count() -> int:
    """Return the number of threads of an in-process run."""
    from dask.system import CPU_COUNT

    return int(get_setting("threads") or CPU_COUNT)

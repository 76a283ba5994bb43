"""The memory limit that the operating system imposes on this process.

Dask's own lookup reads only the root cgroup, and importing `distributed` can take longer than an in-process run.
"""

import functools
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_PROC_DIRECTORY = Path("/proc/self")
# For each file system type: the files that contain a limit, and their patterns. memory.high throttles a process.
# The memory.stat of v1 includes the limits of ancestors that are not visible in a container's mount.
_LIMIT_PATTERNS = {
    "cgroup2": {"memory.max": r"^(\d+)$", "memory.high": r"^(\d+)$"},
    "cgroup": {"memory.limit_in_bytes": r"^(\d+)$", "memory.stat": r"^hierarchical_memory_limit (\d+)$"},
}


@functools.cache
def get_system_memory_limit() -> int:
    """Return the minimum, in bytes, of physical memory, RLIMIT_RSS and the process's cgroup limits."""
    limits = [psutil.virtual_memory().total, *read_cgroup_limits(_PROC_DIRECTORY)]
    if sys.platform != "win32":
        import resource

        limits += resource.getrlimit(resource.RLIMIT_RSS)
    return min(limit for limit in limits if limit > 0)  # RLIM_INFINITY is -1 or the maximum integer


def read_cgroup_limits(proc_directory: Path) -> Iterator[int]:
    """Yield the cgroup v1 and v2 memory limits that apply to the process that `proc_directory` describes."""
    for file_system_type, directory in _find_cgroup_directories(proc_directory):
        for file_name, pattern in _LIMIT_PATTERNS[file_system_type].items():
            yield from map(int, re.findall(pattern, _read_optional_file(directory / file_name), re.MULTILINE))


def _find_cgroup_directories(proc_directory: Path) -> Iterator[tuple[str, Path]]:
    """Yield the file system type and directory of the process's memory cgroup, and of each visible ancestor."""
    cgroup_paths = {}
    for line in _read_optional_file(proc_directory / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read_optional_file(proc_directory / "mountinfo").split("\n"):
        mount_match = re.fullmatch(r"\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)", line)
        if not mount_match:
            continue
        escaped_root, escaped_mount_point, file_system_type, mount_options = mount_match.groups()
        if file_system_type not in cgroup_paths or (
            file_system_type == "cgroup" and "memory" not in mount_options.split(",")
        ):
            continue
        mount_root = _unescape_path(escaped_root)
        mount_point = _unescape_path(escaped_mount_point)
        # A container may mount only a subtree, and a cgroup outside its namespace is shown as /../name.
        cgroup_path = cgroup_paths[file_system_type]
        is_visible = cgroup_path.is_relative_to(mount_root) and ".." not in cgroup_path.parts
        relative_path = cgroup_path.relative_to(mount_root) if is_visible else PurePosixPath()
        for ancestor in (relative_path, *relative_path.parents):
            yield file_system_type, Path(mount_point, ancestor)


def _unescape_path(field: str) -> str:
    """Decode the octal escapes that mountinfo uses for spaces and backslashes in `field`."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)


def _read_optional_file(path: Path) -> str:
    """Return the text of `path`, or an empty string if it cannot be read."""
    with suppress(OSError):
        return path.read_text(errors="surrogateescape")
    return ""

"""The default memory limit is the minimum of the limits that the system imposes on the process."""

import resource
import subprocess
import sys

import distributed
import pytest

from distfactor.engine.executor import TaskExecutor
from distfactor.runtime import system_memory
from tests.engine.helpers import start_threaded_cluster

V1_UNLIMITED_BYTES = "9223372036854771712\n"
V2_MOUNT = "30 24 0:26 / {root}/cgroup\\040fs rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1_MOUNTS = (
    "37 36 0:33 / {root}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "40 36 0:36 / {root}/memory rw - cgroup cgroup rw,memory\n"
    "46 36 0:42 / {root}/unified rw - cgroup2 cgroup2 rw\n"
)
V1_CGROUPS = "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n0::/\n"

# Each case has the contents of /proc/self/cgroup and mountinfo, and cgroup files whose effective limit is 900,000,000.
CGROUP_CASES = {
    "systemd MemoryMax": (
        "0::/system.slice/nightly.service\n",
        V2_MOUNT,
        {
            "cgroup fs/system.slice/memory.max": "max\n",
            "cgroup fs/system.slice/nightly.service/memory.max": "900000000\n",
            "cgroup fs/system.slice/nightly.service/memory.low": "1000\n",
            "cgroup fs/system.slice/other.service/memory.max": "1000\n",
        },
    ),
    "systemd MemoryHigh": (
        "0::/a\n",
        V2_MOUNT,
        {"cgroup fs/a/memory.max": "990000000\n", "cgroup fs/a/memory.high": "900000000\n"},
    ),
    "v2 ancestor": (
        "0::/job/step/task\n",
        V2_MOUNT,
        {"cgroup fs/job/memory.max": "900000000\n", "cgroup fs/job/step/task/memory.max": "990000000\n"},
    ),
    "v2 container": ("0::/\n", V2_MOUNT, {"cgroup fs/memory.max": "900000000\n"}),
    "v2 outside the namespace": (
        "0::/../sibling\n",
        V2_MOUNT,
        {"cgroup fs/memory.max": "900000000\n", "sibling/memory.max": "1000\n"},
    ),
    "v1 Slurm ancestor": (
        V1_CGROUPS,
        V1_MOUNTS,
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED_BYTES,
            "memory/other/memory.limit_in_bytes": "1000\n",
            "memory/slurm/job_7/memory.limit_in_bytes": "900000000\n",
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": V1_UNLIMITED_BYTES,
        },
    ),
    "v1 container with a hidden ancestor": (
        V1_CGROUPS,
        "40 36 0:36 /slurm/job_7/step_0 {root}/memory ro - cgroup cgroup rw,memory\n",
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED_BYTES,
            "memory/memory.stat": "cache 4096\nhierarchical_memory_limit 900000000\ntotal_rss 8192\n",
        },
    ),
}


@pytest.fixture
def install_cgroup_files(tmp_path, monkeypatch):
    """A function that writes mock /proc and cgroup files, and makes `system_memory` read them."""

    def install_files(cgroup, mountinfo, files):
        for name, text in {"cgroup": cgroup, "mountinfo": mountinfo.format(root=tmp_path), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(system_memory, "_PROC_DIRECTORY", tmp_path)
        system_memory.get_system_memory_limit.cache_clear()

    yield install_files
    system_memory.get_system_memory_limit.cache_clear()


@pytest.mark.parametrize("case", CGROUP_CASES)
def test_in_process_memory_limit_is_cgroup_limit(install_cgroup_files, case):
    install_cgroup_files(*CGROUP_CASES[case])
    assert TaskExecutor().resources.memory_limit == 900_000_000


def test_read_cgroup_limits_is_empty_without_cgroups(tmp_path):
    assert not list(system_memory.read_cgroup_limits(tmp_path))


def test_worker_memory_limit_is_capped_by_cgroup(install_cgroup_files):
    install_cgroup_files(*CGROUP_CASES["v2 ancestor"])
    with start_threaded_cluster(memory_limit="8GB") as cluster, distributed.Client(cluster):
        executor = TaskExecutor()
        assert executor.cluster
        assert executor.resources.memory_limit == 900_000_000


def test_local_memory_limit_is_soft_rlimit_rss():
    limits = (800_000_000, resource.getrlimit(resource.RLIMIT_RSS)[1])
    program = (
        f"import resource; resource.setrlimit(resource.RLIMIT_RSS, {limits})\n"
        "from distfactor.runtime.config import get_local_memory_limit; print(get_local_memory_limit())"
    )
    assert int(subprocess.check_output([sys.executable, "-c", program])) == 800_000_000

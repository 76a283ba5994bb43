"""A scheduler, four workers and a client, each with a private network namespace and disk, that share one S3 server."""

import json
import os
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack

import pytest
from numpy.testing import assert_allclose

import distfactor
from tests.support import index_by_id

pytestmark = pytest.mark.skipif(not shutil.which("ip") or os.geteuid(), reason="needs root and iproute2")

# The IP addresses of the hosts, on a private bridge that `process_launcher` creates.
STORE, SCHEDULER, CLIENT, *WORKERS = (f"10.213.0.{number}" for number in range(1, 8))
GRAPH_OPTIONS = {"nodes": 80_000, "edges": 800_000, "blocks": 4, "files": 2}
S3 = {"endpoint_url": f"http://{STORE}:5000", "key": "dummy-key", "secret": "dummy-secret"}


def run_ip_command(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


@pytest.fixture
def process_launcher(tmp_path):
    """A function that starts a Python command on a host. The hosts share one bridge, which has no external route."""
    prefix = f"distfactor-{uuid.uuid4().hex[:6]}"
    environment = os.environ | {"TMPDIR": str(tmp_path), "FSSPEC_S3": json.dumps(S3)}
    environment |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
    with ExitStack() as stack:
        for index, host in enumerate(["switch", STORE, SCHEDULER, CLIENT, *WORKERS]):
            run_ip_command(f"netns add {prefix}-{host}")
            stack.callback(run_ip_command, f"netns delete {prefix}-{host}")
            if host == "switch":
                run_ip_command(f"-n {prefix}-switch link add name hub up type bridge")
                continue
            run_ip_command(
                f"-n {prefix}-switch link add port{index} up master hub type veth peer eth0 netns {prefix}-{host}"
            )
            for command in (f"address add {host}/24 dev eth0", "link set eth0 up", "link set lo up"):
                run_ip_command(f"-n {prefix}-{host} {command}")

        def start_process(host, *arguments, **options):
            """Start Python with `arguments` in the network namespace of `host`, with a private tmpfs as TMPDIR."""
            mount_private_disk = ["sh", "-c", 'mount -t tmpfs none "$TMPDIR" && exec "$@"', "sh"]
            command = ["ip", "netns", "exec", f"{prefix}-{host}", *mount_private_disk, sys.executable, *arguments]
            process = stack.enter_context(subprocess.Popen(command, env=environment, text=True, **options))
            stack.callback(process.kill)
            return process

        yield start_process


def test_separate_hosts_match_in_process_result_and_planned_traffic(process_launcher, tmp_path):
    process_launcher(STORE, "-m", "moto.server", "-H", STORE, "-p", "5000", stderr=subprocess.DEVNULL)
    process_launcher(SCHEDULER, "-m", "dask", "scheduler", "--host", SCHEDULER, "--no-dashboard")
    for host in WORKERS:
        options = ["--host", host, "--nthreads", "1", "--memory-limit", "2GB", "--no-nanny", "--no-dashboard"]
        process_launcher(host, "-m", "dask", "worker", f"tcp://{SCHEDULER}:8786", *options)
    client = process_launcher(CLIENT, "-c", f"from {__name__} import run_client; run_client()", stdout=subprocess.PIPE)
    actual = json.loads(client.communicate(timeout=280)[0])

    distfactor.generate(tmp_path / "edges", **GRAPH_OPTIONS)
    expected = distfactor.vsp(tmp_path / "edges", 4, tol=1e-8)
    assert_allclose(actual["values"], expected.singular_values, rtol=1e-8)
    assert_allclose(actual["factors"], index_by_id(expected.nodes).loc[:, "z1":], atol=1e-5)
    print(f"bytes per pass: {actual['measured']:,.0f} measured, {actual['planned']:,} planned")
    assert_allclose(actual["measured"], actual["planned"], rtol=0.25)


def run_client():
    """Run vsp and svd on the cluster, and print the factors and the measured and planned bytes per pass as JSON."""
    import distributed
    import fsspec
    import psutil

    with (
        distributed.Client(f"tcp://{SCHEDULER}:8786", timeout=120) as client,
        distfactor.configure(work_dir="s3://bucket/work", checkpoint_seconds=1000),
    ):
        client.wait_for_workers(4, timeout=120)
        fsspec.filesystem("s3").mkdir("bucket")
        distfactor.generate("s3://bucket/edges", **GRAPH_OPTIONS)
        graph = distfactor.read_graph("s3://bucket/edges")
        distfactor.vsp(graph, 4, tol=1e-8).save("s3://bucket/out")
        result = distfactor.load("s3://bucket/out")

        def count_received_bytes():
            return sum(client.run(lambda: psutil.net_io_counters(pernic=True)["eth0"].bytes_recv).values())

        # Two runs differ only in their passes, so the traffic of loading tiles cancels in the difference.
        byte_counts = [count_received_bytes()]
        pass_counts = []
        for tol in (1e-6, 1e-12):
            pass_counts.append(distfactor.svd(graph, 4, tol=tol).passes)
            byte_counts.append(count_received_bytes())
        report = {
            "values": result.singular_values.tolist(),
            "factors": index_by_id(result.nodes).loc[:, "z1":].to_numpy().tolist(),
            "measured": (byte_counts[2] - 2 * byte_counts[1] + byte_counts[0]) / (pass_counts[1] - pass_counts[0]),
            "planned": distfactor.plan(graph, 4, tol=1e-12).network_per_pass,
        }
    print(json.dumps(report))

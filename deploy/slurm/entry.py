"""The entry point of every task of job.sbatch: python entry.py SCHEDULER_FILE JOB.toml [options of `distfactor run`]"""

import os
import sys

import distributed
from dask_jobqueue.slurm import SLURMRunner

from distfactor.cli import cli

START_TIMEOUT_SECONDS = 600


def main(scheduler_file: str, *arguments: str) -> None:
    """Run this task as the scheduler, a worker, or the client that calls `distfactor run` with `arguments`."""
    thread_count = int(os.environ["SLURM_CPUS_PER_TASK"])
    memory_mib = thread_count * int(os.environ.get("SLURM_MEM_PER_CPU", 0))
    memory_limit = f"{memory_mib}MiB" if memory_mib else "auto"
    # The dashboard has no authentication, so it listens on loopback and is accessed through an SSH tunnel.
    network_options = {"interface": os.environ.get("DISTFACTOR_INTERFACE"), "dashboard_address": "127.0.0.1:0"}
    # Only the client task returns from this call. If it is killed, the other tasks exit after `idle_timeout`.
    with SLURMRunner(
        scheduler_file=scheduler_file,
        scheduler_options={**network_options, "protocol": "tls", "dashboard": True, "idle_timeout": "30 minutes"},
        worker_options={**network_options, "nthreads": thread_count, "memory_limit": memory_limit},
    ) as runner:
        # SLURMRunner stops the cluster over this connection, but creates it without TLS settings.
        tls_arguments = distributed.Security().get_connection_args("client")
        runner.scheduler_comm = distributed.rpc(runner.scheduler_address, connection_args=tls_arguments)
        with distributed.Client(runner.scheduler_address) as client:
            client.wait_for_workers(runner.n_workers, timeout=START_TIMEOUT_SECONDS)
            dashboard_port = client.scheduler_info()["services"]["dashboard"]
        print(
            f"Scheduler at {runner.scheduler_address}, with its dashboard on port {dashboard_port} of that host.",
            flush=True,
        )
        cli(["run", *arguments, "--scheduler", runner.scheduler_address], prog_name="distfactor")


if __name__ == "__main__":
    main(*sys.argv[1:])

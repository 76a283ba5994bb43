"""A fork server that runs `distfactor run` in child processes, and kills each child at a crash point.

Forking avoids repeated imports.

Each line of standard input is a JSON pair: the fsspec options for S3, and a list of [arguments, crash point]. The
commands run concurrently. The response is one line with each command's exit code and mutation at the crash point.

A mutation is a write, a removal or a pointer swap in the output directory. A crash point is either a mutation count, or
a regular expression that is matched against the log of mutations.
"""

import json
import os
import re
import signal
import sys
from contextlib import contextmanager

import fsspec
import s3fs  # noqa: F401
import scipy.optimize  # noqa: F401

import distfactor
from distfactor.cli import cli
from distfactor.pipeline.publishing import pending_runs
from distfactor.pipeline.publishing.latest_pointer import LatestPointer
from distfactor.storage.location import Location
from tests.support import generate_planted_edges


def install_crash_hooks(crash_point, report_descriptor):
    """Patch the storage functions to report the mutation at `crash_point` on `report_descriptor`, and then SIGKILL."""
    mutations = []
    create_file = Location.create
    remove_file = pending_runs._remove_file
    compare_and_swap = LatestPointer.compare_and_swap

    def record_mutation(description):
        """Log `description` if it names an output path. At `crash_point`, report it and kill this process."""
        if "/out/" in f"{description}/":
            mutations.append(description)
        if isinstance(crash_point, str):
            should_crash = re.search(crash_point, "\n".join(mutations))
        else:
            should_crash = len(mutations) == crash_point
        if should_crash:
            os.write(report_descriptor, description.encode())
            os.kill(os.getpid(), signal.SIGKILL)

    @contextmanager
    def create_file_and_record_write(file):
        """Wrap `Location.create`, and record a write mutation before `file` is committed."""
        with create_file(file) as stream:
            yield stream
            record_mutation(f"write {file}")

    def record_and_remove_file(file):
        record_mutation(f"remove {file}")
        remove_file(file)

    def record_and_swap_pointer(pointer, fields):
        record_mutation(f"swap {pointer.directory}")
        return compare_and_swap(pointer, fields)

    Location.create = create_file_and_record_write
    pending_runs._remove_file = record_and_remove_file
    LatestPointer.compare_and_swap = record_and_swap_pointer


def fork_job(arguments, crash_point):
    """Run `distfactor run` with `arguments` in a child process, and return its pid and the read end of its pipe."""
    read_descriptor, write_descriptor = os.pipe()
    if pid := os.fork():
        os.close(write_descriptor)
        return pid, read_descriptor
    os.dup2(2, 1)  # standard output is reserved for the server's responses
    install_crash_hooks(crash_point, write_descriptor)
    try:
        cli(["run", *arguments])
    except SystemExit as system_exit:
        os._exit(system_exit.code)


def wait_for_job(pid, read_descriptor):
    """Wait for the child `pid`, and return its exit code and the mutation that it reported on `read_descriptor`."""
    with os.fdopen(read_descriptor) as stream:
        _, wait_status = os.waitpid(pid, 0)
        return os.waitstatus_to_exitcode(wait_status), stream.read()


if __name__ == "__main__":
    # Load the Numba kernels once, before forking.
    distfactor.vsp(generate_planted_edges(), 3, start=distfactor.svd(generate_planted_edges(), 3))
    for line in sys.stdin:
        fsspec.config.conf["s3"], commands = json.loads(line)
        children = [fork_job(*command) for command in commands]
        print(json.dumps([wait_for_job(*child) for child in children]), flush=True)

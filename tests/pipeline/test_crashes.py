"""Tests with real job processes that are killed, or that run concurrently."""

import itertools
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest

import distfactor
from distfactor.storage import temporary_directory
from distfactor.storage.location import Location
from tests.pipeline.support import VSP_STEP, get_date, verify_run

VSP_AND_SVD_STEPS = f"{VSP_STEP}[steps.svd]\nrank = 2\n"
# One pattern for each kind of mutation that `crashing_job` logs.
CRASH_PATTERNS = [
    "vsp/nodes.parquet",
    "svd/summary",
    "write .*manifest",
    "swap ",
    "swap (?s:.*)remove",
    "remove .*manifest",
]


@pytest.fixture(scope="module")
def run_in_subprocesses():
    """A function that runs one job process per day, and returns the exit code and crash-point mutation of each."""
    command = [sys.executable, "-m", "tests.pipeline.crashing_job"]
    project_root = Path(__file__).parents[2]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=project_root
    ) as server:

        def run_in_subprocesses(job, *days, crash_point=None):
            commands = [([str(job.job_file), "--date", str(get_date(day)), "-q"], crash_point) for day in days]
            print(json.dumps([fsspec.config.conf.get("s3", {}), commands]), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield run_in_subprocesses


def test_job_killed_at_any_mutation_leaves_latest_run_intact_and_rerun_succeeds(disk_or_s3_job, run_in_subprocesses):
    job = disk_or_s3_job.write_job_file(VSP_AND_SVD_STEPS, output_keys="report = false\nkeep = 1")
    latest_run = job.run_day(0).run
    crash_point_mutations = []
    reuse_combinations = set()
    # On disk, crash at every mutation. On S3, which is slower, crash once per pattern, and then run without a crash.
    crash_points = [*CRASH_PATTERNS, None] if "s3://" in job.output_url else itertools.count(1)
    for day, crash_point in enumerate(crash_points, 1):
        job.write_edges(day)
        [(exit_code, mutation)] = run_in_subprocesses(job, day, crash_point=crash_point)
        if exit_code == 0:
            break
        assert exit_code == -signal.SIGKILL
        crash_point_mutations.append(mutation)
        run_after_crash = job.load_latest_run()
        assert run_after_crash.name == latest_run.name or run_after_crash.date == get_date(day)

        outcome = job.run_day(day)

        assert outcome.is_new == (run_after_crash.name == latest_run.name)
        assert outcome.run.manifest["previous"] == latest_run.name
        latest_run = job.load_latest_run()
        assert latest_run.date == get_date(day)
        assert job.list_output_names() == [latest_run.name], mutation
        assert job.list_output_names("pending") == [], mutation
        reuse_combinations.add(tuple(step["reused"] for step in latest_run.manifest["steps"].values()))
    assert reuse_combinations == {(False, False), (True, False), (True, True)}
    assert all(re.search(pattern, "\n".join(crash_point_mutations)) for pattern in CRASH_PATTERNS)


def test_killed_first_run_publishes_nothing(nightly_job, run_in_subprocesses):
    nightly_job.write_edges(0)
    [(exit_code, _)] = run_in_subprocesses(nightly_job, 0, crash_point=5)
    assert exit_code == -signal.SIGKILL
    with pytest.raises(distfactor.InputError):
        distfactor.load(nightly_job.output_url)
    [(exit_code, _)] = run_in_subprocesses(nightly_job, 0)
    assert exit_code == 0
    assert nightly_job.list_output_names() == [nightly_job.load_latest_run().name]


def test_abandoned_work_directory_is_claimed_only_once(disk_or_s3_job):
    token = "0" * 32
    with distfactor.configure(work_dir=disk_or_s3_job.output_url):
        directory = temporary_directory.create_temporary_directory("graph", token)
        directory.lease.release_for_resume()
        # Both claims happen before either claimant has written its owner file.
        assert [temporary_directory._claim_or_remove_orphans(directory.parent, token) for _ in range(2)] == [
            directory,
            None,
        ]


@pytest.mark.parametrize(
    ("disk_or_s3_job", "days"), [("disk", (1, 1)), ("disk", (1, 2)), ("s3", (1, 2))], indirect=["disk_or_s3_job"]
)
def test_concurrent_jobs_succeed_after_killed_job(disk_or_s3_job, run_in_subprocesses, days):
    job = disk_or_s3_job.write_job_file(VSP_AND_SVD_STEPS)
    job.run_day(0)
    for day in set(days):
        job.write_edges(day)
    [(exit_code, _)] = run_in_subprocesses(job, 1, crash_point=6)
    assert exit_code == -signal.SIGKILL

    assert [exit_code for exit_code, _ in run_in_subprocesses(job, *days)] == [0, 0]

    for run_name in job.list_output_names():
        verify_run(distfactor.load(Location.from_url(job.output_url) / "runs" / run_name))
    assert job.load_latest_run().date == get_date(max(days))
    assert job.run_day(3).is_new and job.load_latest_run().date == get_date(3)

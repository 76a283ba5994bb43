"""The temporary files of a killed process are removed, and those of a running process never are."""

import gc
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

import distfactor
from distfactor.storage.temporary_directory import create_temporary_directory, open_local_scratch
from tests.support import wait_until

OWNER_PROGRAM = """
import os, sys
from distfactor.storage.temporary_directory import create_temporary_directory
{before}
directory = create_temporary_directory("graph")
open(os.path.join(directory.path, "stripe"), "w").close()
{after}
print(flush=True)
sys.stdin.read()
"""


@contextmanager
def start_owner_process(temporary_directory, before="", after=""):
    """Start a process that creates a temporary file named `stripe`, and runs until its stdin is closed.

    `before` and `after` are code that the process runs before and after creating the file.
    """
    command = [sys.executable, "-c", OWNER_PROGRAM.format(before=before, after=after)]
    environment = os.environ | {"TMPDIR": str(temporary_directory)}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


def count_stripe_files(directory):
    return len(list(directory.rglob("stripe")))


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_cleanup_process_removes_files_of_killed_process(tmp_path, signal_number):
    temporary_directory = tmp_path / "a b*"
    temporary_directory.mkdir()
    unrelated_file = temporary_directory / "distfactor-process-notes"
    unrelated_file.touch()
    with start_owner_process(temporary_directory) as owner:
        assert count_stripe_files(tmp_path) == 1
        owner.send_signal(signal_number)
        assert owner.wait() == -signal_number
    wait_until(lambda: list(temporary_directory.iterdir()) == [unrelated_file], 20)


def test_later_run_removes_files_of_killed_container_but_not_of_running_process(tmp_path):
    with start_owner_process(tmp_path):
        # In a killed container the cleanup process does not run either.
        with start_owner_process(
            tmp_path, before="import subprocess; subprocess.run = lambda *_, **__: None"
        ) as killed_process:
            killed_process.kill()
        assert count_stripe_files(tmp_path) == 2
        with start_owner_process(tmp_path):
            assert count_stripe_files(tmp_path) == 2
        assert count_stripe_files(tmp_path) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("age_days", "is_removed"), [(6, False), (8, True)])
def test_directory_of_another_host_is_removed_only_after_one_week(tmp_path, monkeypatch, age_days, is_removed):
    directory = tmp_path / "distfactor-process-remote"
    directory.mkdir()
    (directory / "owner.host").write_text("another-host\nanother-boot-id")
    os.utime(directory / "owner.host", (time.time() - age_days * 86400,) * 2)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    create_temporary_directory("graph")
    assert directory.exists() != is_removed


def test_forked_child_keeps_files_of_parent(tmp_path):
    with start_owner_process(tmp_path, after="os.fork() or sys.exit(); os.wait()"):
        assert count_stripe_files(tmp_path) == 1


def test_local_scratch_is_in_process_directory_when_work_directory_is_remote(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with distfactor.configure(work_dir="memory://work"), open_local_scratch("spill") as spill_directory:
        assert spill_directory.startswith(str(tmp_path / "distfactor-process-"))
    gc.collect()
    assert not list(tmp_path.iterdir())

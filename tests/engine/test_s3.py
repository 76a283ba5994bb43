"""Runs whose input, work directory and output are on a local mock of S3."""

import os
import signal
import subprocess

import fsspec
import pandas as pd
import pytest

import distfactor
from distfactor.storage.filesystems.store_errors import redact_urls
from tests.engine.helpers import assert_saved_nodes_equal
from tests.support import COMMAND, run_command, wait_until


def test_command_resumes_with_all_paths_on_s3(s3, edges, baseline_nodes, two_workers):
    filesystem = fsspec.filesystem("s3", use_listings_cache=False)
    filesystem.put(f"{edges}/", f"{s3}/edges/", recursive=True)
    environment = os.environ | {"DASK_DISTFACTOR__BUCKET_ROWS": "1500"}
    cluster_options = ["--scheduler", two_workers.scheduler_address, "--work-dir", f"{s3}/work"]
    stderr = run_command("ingest", f"{s3}/edges", "-o", f"{s3}/store", *cluster_options, env=environment).stderr
    assert "3,000 nodes" in stderr

    arguments = ["vsp", f"{s3}/store", "--rank", "4", "--tol", "1e-9", "-o", f"{s3}/out", *cluster_options]
    checkpoint_environment = environment | {"DASK_DISTFACTOR__CHECKPOINT_SECONDS": "0"}
    with subprocess.Popen([*COMMAND, *arguments], env=checkpoint_environment, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: process.poll() is not None or filesystem.glob(f"{s3}/work/*/state.json"))
        process.kill()
    assert process.returncode == -signal.SIGKILL
    stderr += run_command(*arguments, env=environment).stderr
    assert "Resuming vsp" in stderr

    distfactor.load(f"{s3}/out").save(f"{s3}/out")
    assert_saved_nodes_equal(f"{s3}/out", baseline_nodes)
    assert filesystem.find(f"{s3}/work") == []
    json_text = b"".join(filesystem.cat(filesystem.glob(f"{s3}/**/*.json")).values()).decode()
    assert "dummy-secret" not in stderr + json_text


def test_result_on_s3_is_replaced_atomically(s3, edges, monkeypatch):
    filesystem = fsspec.filesystem("s3", use_listings_cache=False)
    distfactor.vsp(edges, 3).save(f"{s3}/out")
    copy_file = type(filesystem)._cp_file

    async def copy_file_or_fail_on_degrees(self, source, target, **options):
        """Copy `source` to `target`, or raise `OSError` if `source` contains the word degrees."""
        if "degrees" in source:
            raise OSError("connection lost")
        await copy_file(self, source, target, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="connection lost"):
        patch.setattr(type(filesystem), "_cp_file", copy_file_or_fail_on_degrees)
        distfactor.vsp(edges, 4).save(f"{s3}/out")
    assert distfactor.load(f"{s3}/out").Z.compute().shape == (3000, 3)
    distfactor.svd(edges, 2).save(f"{s3}/out")
    assert pd.read_parquet(f"{s3[5:]}/out/nodes.parquet", filesystem=filesystem).shape == (3000, 3)
    assert len(filesystem.find(s3)) == 2


def test_error_messages_redact_credentials_in_urls(s3, tmp_path):
    process = run_command(
        "svd", f"s3://someone:hunter2@{s3[5:]}/missing?token=hunter3", "--rank", 2, "-o", tmp_path / "out"
    )
    assert process.returncode != 0
    assert "hunter" not in process.stderr
    assert redact_urls("ftp://me:p@ss@host/x") == "ftp://host/x"
    assert (
        redact_urls("at ftp://me:a/b@host/x and https://host/y?sig=1 too") == "at ftp://host/x and https://host/y too"
    )

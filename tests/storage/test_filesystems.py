"""Writes to file systems that ignore fsspec's `autocommit`."""

from pathlib import Path

import fsspec
import pandas as pd
import pyarrow.fs
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry
from fsspec.spec import AbstractBufferedFile

import distfactor
from distfactor.storage.location import Location
from tests.support import generate_planted_edges, index_by_id


class MockAzureFile(AbstractBufferedFile):
    """A mock of adlfs' file, which stages blocks, commits them on close despite `autocommit`, and cannot discard."""

    def _initiate_upload(self):
        self.blocks = []

    def _upload_chunk(self, final=False):
        self.blocks.append(self.buffer.getvalue())
        if final:
            self.fs.pipe_file(self.path, b"".join(self.blocks))


class MockAzureFileSystem(MemoryFileSystem):
    """A mock of adlfs: `pipe_file` and `put_file` are atomic, and `cp_file` returns while the copy is pending."""

    protocol = "abfs"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("abfs://"))

    def _open(self, path, mode="rb", **options):
        return MockAzureFile(self, path, mode, **options) if mode == "wb" else super()._open(path, mode, **options)

    def pipe_file(self, path, value, mode="overwrite", **options):
        MemoryFileSystem().pipe_file(self._strip_protocol(path), value, mode)

    def put_file(self, local_path, path, **options):
        self.pipe_file(path, Path(local_path).read_bytes())

    def cp_file(self, source, target, **options):
        self.pipe_file(target, b"")


class MockHadoopFileSystem(ArrowFSWrapper):
    """fsspec's wrapper for HDFS, backed by Arrow's local file system instead of libhdfs."""

    protocol = "hdfs"

    def __init__(self, **options):
        super().__init__(pyarrow.fs.LocalFileSystem(), **options)


class UnknownFileSystem(MemoryFileSystem):
    """A file system with a protocol for which distfactor has no atomic writer."""

    protocol = "unknown"


@pytest.fixture(params=[MockAzureFileSystem, MockHadoopFileSystem], ids=["adlfs", "hdfs"])
def root_url(request, tmp_path, monkeypatch):
    """The URL of `tmp_path` on a mock Azure or HDFS file system."""
    monkeypatch.setitem(_registry, request.param.protocol, request.param)
    return f"{request.param.protocol}://{tmp_path}"


def test_interrupted_write_keeps_previous_file(root_url):
    file = Location.from_url(root_url) / "file"
    file.fs.pipe_file(file.path, b"previous content")
    with pytest.raises(KeyboardInterrupt), file.create() as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    assert file.fs.cat_file(file.path) == b"previous content"
    assert file.parent.list_children() == [file]


def test_stores_results_and_work_directories_are_written_and_replaced(root_url, invoke_cli, results):
    generate_planted_edges(seed=1).to_csv("edges.csv", index=False)
    results[0].save(f"{root_url}/out")
    for line in ("ingest edges.csv -o {0}/store --work-dir {0}/work", "svd {0}/store --rank 2 -o {0}/out"):
        outcome = invoke_cli(line.format(root_url))
        assert outcome.exit_code == 0, outcome.output
    filesystem, path = fsspec.url_to_fs(f"{root_url}/out/nodes.parquet")
    for actual in (pd.read_parquet(path, filesystem=filesystem), distfactor.load(f"{root_url}/out").nodes):
        pd.testing.assert_frame_equal(index_by_id(actual), index_by_id(results[1].nodes))


@pytest.mark.parametrize("options", ["-o unknown://out", "-o out --work-dir unknown://work"])
def test_file_system_without_atomic_writes_is_rejected_before_input_is_read(invoke_cli, monkeypatch, options):
    monkeypatch.setitem(_registry, "unknown", UnknownFileSystem)
    outcome = invoke_cli(f"svd missing.csv --rank 2 {options}")
    assert outcome.exit_code == 2 and "Cannot write to unknown://" in outcome.output

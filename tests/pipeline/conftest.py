import pytest

from tests.pipeline.support import NightlyJob


@pytest.fixture
def nightly_job(tmp_path):
    """A job with one `vsp` step, and its output on disk."""
    return NightlyJob(tmp_path, str(tmp_path / "out")).write_job_file()


@pytest.fixture(params=["disk", "s3"])
def disk_or_s3_job(request, tmp_path):
    """A job with one `vsp` step, parametrized over an output on disk and an output on a local S3 server."""
    root = tmp_path if request.param == "disk" else request.getfixturevalue("s3")
    return NightlyJob(tmp_path, f"{root}/out").write_job_file()

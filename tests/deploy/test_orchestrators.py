"""The Airflow and Dagster examples publish a run. Each is installed into its own environment, on top of this one."""

import os
import sys
import sysconfig

import pytest

import distfactor
from tests.deploy.support import DEPLOY_DIRECTORY, PROJECT_ROOT, check_output
from tests.pipeline.support import NightlyJob, get_date

RUN_DATE = str(get_date(0))


@pytest.fixture
def job(tmp_path):
    job = NightlyJob(tmp_path, str(tmp_path / "out")).write_job_file("[steps.svd]\nrank = 1")
    job.write_edges(0)
    return job


def install_environment(directory, requirement):
    """Create an environment with `requirement` that also sees this environment's packages, and return its Python."""
    uv_command = [sys.executable, "-m", "uv", "--quiet"]
    check_output(*uv_command, "venv", "--python", sys.executable, directory)
    check_output(*uv_command, "pip", "install", "--python", directory, requirement)
    (site_packages,) = directory.glob("lib/*/site-packages")
    (site_packages / "project.pth").write_text(f"{PROJECT_ROOT}\n{sysconfig.get_path('purelib')}\n")
    return directory / "bin/python"


def test_dagster_asset_publishes_and_does_not_retry_invalid_job(job, tmp_path):
    python = install_environment(tmp_path / "environment", "dagster")
    script = f"""
import dagster, os, pathlib
from distfactor_nightly import definitions
asset_job = definitions.resolve_job_def("distfactor_nightly")
assert asset_job.execute_in_process(partition_key="{RUN_DATE}").success
pathlib.Path(os.environ["DISTFACTOR_JOB_FILE"]).write_text("invalid = 1")
result = asset_job.execute_in_process(partition_key="{RUN_DATE}", raise_on_error=False)
assert not result.success and not any(event.is_step_up_for_retry for event in result.all_events)
"""
    variables = {"DISTFACTOR_JOB_FILE": str(job.job_file), "DAGSTER_DISABLE_TELEMETRY": "1"}
    check_output(python, "-c", script, cwd=DEPLOY_DIRECTORY / "dagster", env=os.environ | variables)
    assert str(distfactor.load(job.output_url).date) == RUN_DATE


def test_airflow_dag_publishes(job, tmp_path):
    python = install_environment(tmp_path / "environment", "apache-airflow")
    environment = os.environ | {
        "DISTFACTOR_JOB_FILE": str(job.job_file),
        "AIRFLOW_HOME": str(tmp_path / "airflow"),
        "AIRFLOW__CORE__DAGS_FOLDER": str(DEPLOY_DIRECTORY / "airflow"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW__USAGE_DATA_COLLECTION__ENABLED": "false",
    }
    for arguments in (["db", "migrate"], ["dags", "test", "distfactor_nightly", RUN_DATE]):
        check_output(python, "-m", "airflow", *arguments, env=environment)
    assert str(distfactor.load(job.output_url).date) == RUN_DATE

"""Tests of the Dockerfile, the Compose file, and the command of each container."""

import json
import re
import shlex
import subprocess
import tomllib
from pathlib import Path
from urllib.request import urlopen

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import distfactor
from tests.deploy.support import (
    DEPLOY_DIRECTORY,
    PROJECT_ROOT,
    apply_replacements,
    build_environment,
    check_output,
    find_free_ports,
    find_tool,
)
from tests.pipeline.support import verify_run
from tests.support import is_listening, wait_until

IMAGE = f"distfactor:{distfactor.__version__}"
COMPOSE_FILE = DEPLOY_DIRECTORY / "compose.yaml"


def read_dockerfile_instructions(keyword):
    """Return the arguments of each Dockerfile instruction that starts with `keyword`."""
    return re.findall(rf"^{keyword} (.*)", (DEPLOY_DIRECTORY / "Dockerfile").read_text(), re.MULTILINE)


def read_compose_services():
    """Return the services in the Compose file, as Compose itself resolves them."""
    command = [find_tool("docker-compose"), "--file", COMPOSE_FILE, "--profile", "job", "config", "--format", "json"]
    return json.loads(check_output(*command))["services"]


def read_compose_commands():
    """Return the command and environment of each service in the Compose file, and the scheduler's health check."""
    services = read_compose_services()
    commands_by_service = {name: (service["command"], {}) for name, service in services.items()}
    return commands_by_service, services["scheduler"]["healthcheck"]["test"][1:]


def read_kubernetes_commands():
    """Return the command and environment of each container in the DaskJob, and a command for the readiness probe."""
    spec = yaml.safe_load((DEPLOY_DIRECTORY / "kubernetes/daskjob.yaml").read_text())["spec"]
    pods = {"job": spec["job"], **spec["cluster"]["spec"]}
    containers = {name: pod["spec"]["containers"][0] for name, pod in pods.items()}
    assert {container["image"] for container in containers.values()} == {IMAGE}
    commands_by_service = {}
    for name, container in containers.items():
        variables = {variable["name"]: variable["value"] for variable in container.get("env", ())}
        commands_by_service[name] = (container["command"] + container["args"], variables)
    probe = containers["scheduler"]["readinessProbe"]["httpGet"]
    (port,) = (entry["containerPort"] for entry in containers["scheduler"]["ports"] if entry["name"] == probe["port"])
    probe_command = f"python -c \"import urllib.request as r; r.urlopen('http://127.0.0.1:{port}{probe['path']}')\""
    return commands_by_service, shlex.split(probe_command)


def test_dockerfile_pins_versions_and_uses_non_root_user():
    assert re.fullmatch(r"python:3\.\d+\.\d+-slim-\w+", *read_dockerfile_instructions("FROM"))
    assert read_dockerfile_instructions("USER") == ["10001:10001"]
    lines = (DEPLOY_DIRECTORY / "requirements.txt").read_text().splitlines()
    pinned_versions = dict(line.split("==") for line in lines if not line.startswith("#"))
    pyproject = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())
    extras = pyproject["project"]["optional-dependencies"]
    dependencies = [*pyproject["project"]["dependencies"], *pyproject["build-system"]["requires"]]
    for requirement in map(Requirement, [*dependencies, *extras["s3"], *extras["dashboard"], *extras["kubernetes"]]):
        assert pinned_versions.get(canonicalize_name(requirement.name), "0") in requirement.specifier, requirement


def test_dockerfile_copies_only_existing_files_in_build_context():
    ignore_patterns = (DEPLOY_DIRECTORY / "Dockerfile.dockerignore").read_text().split()
    for arguments in read_dockerfile_instructions("COPY"):
        for source in arguments.split()[:-1]:
            assert (PROJECT_ROOT / source).exists() and f"!{source}" in ignore_patterns
    assert "Usage" in check_output(*json.loads(*read_dockerfile_instructions("CMD")), env=build_environment())


def test_compose_file_is_valid_and_publishes_on_loopback_only(tmp_path):
    services = read_compose_services()
    assert {service["image"] for service in services.values()} == {IMAGE}
    assert [port["host_ip"] for service in services.values() for port in service.get("ports", ())] == ["127.0.0.1"] * 2
    assert Path(services["scheduler"]["build"]["context"], services["scheduler"]["build"]["dockerfile"]).exists()
    invalid_file = tmp_path / "compose.yaml"
    invalid_file.write_text(COMPOSE_FILE.read_text().replace("init:", "int:"))
    process = subprocess.run([find_tool("docker-compose"), "--file", invalid_file, "config"], capture_output=True)
    assert process.returncode != 0


@pytest.mark.parametrize("read_commands", [read_compose_commands, read_kubernetes_commands])
def test_container_commands_publish_nightly_job(read_commands, process_manager, tmp_path):
    commands_by_service, health_check = read_commands()
    scheduler_port, dashboard_port = find_free_ports(2)
    scheduler_address = f"tcp://127.0.0.1:{scheduler_port}"
    replacements = {
        "0.0.0.0": "127.0.0.1",
        "8786": scheduler_port,
        "8787": dashboard_port,
        "/data": tmp_path,
        "/jobs": PROJECT_ROOT / "jobs",
        "tcp://scheduler:8786": scheduler_address,
        "$(DASK_SCHEDULER_ADDRESS)": scheduler_address,
        "$(DASK_WORKER_NAME)": "first",
    }

    def start_service(service_name, **extra_variables):
        """Start the command of `service_name` locally with `extra_variables`, and return its process."""
        command, variables = commands_by_service[service_name]
        environment = build_environment(**variables, **extra_variables)
        return process_manager.start_process(apply_replacements(command, replacements), env=environment)

    scheduler = start_service("scheduler")
    start_service("worker")
    # With the default `bucket-rows`, the sample graph would be processed in-process instead of on the worker.
    job = start_service("job", DASK_DISTFACTOR__BUCKET_ROWS="2048")
    wait_until(lambda: is_listening(dashboard_port))
    check_output(*apply_replacements(health_check, replacements), env=build_environment())

    assert job.wait(200) == 0, job.read_log()
    run = verify_run(distfactor.load(tmp_path / "nightly"))
    assert run["factors"].rank == len(run["communities"].tree.leaves) == 8
    assert "report.html" in run.manifest["checksums"] and "Register worker" in scheduler.read_log()
    with urlopen(f"http://127.0.0.1:{dashboard_port}/metrics") as response:
        assert 'task_prefix_name="checksum"' in response.read().decode()

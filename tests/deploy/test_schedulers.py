"""Tests of the systemd units and the Slurm script."""

import configparser
import re
import shlex
import shutil
import subprocess
import sys

import pytest

import distfactor
from distfactor.pipeline.exit_codes import EXIT_CODES
from tests.deploy.support import DEPLOY_DIRECTORY, apply_replacements, build_environment, check_output, find_tool
from tests.pipeline.support import verify_run

SLURM_SCRIPT = DEPLOY_DIRECTORY / "slurm/job.sbatch"
# A fake srun that starts one process per task, with SLURM_PROCID set, and exits with their maximum exit code.
LOCAL_SRUN_SCRIPT = """#!/usr/bin/env bash
while [[ $1 == --* ]]; do shift; done
for ((task = 0; task < SLURM_NTASKS; task++)); do SLURM_PROCID=$task "$@" & pids+=($!); done
max_code=0
for pid in "${pids[@]}"; do wait "$pid" || max_code=$(($? > max_code ? $? : max_code)); done
exit $max_code
"""
# A fake srun that removes the first line of the file `exit-codes`, and exits with the code on that line.
STUB_SRUN_SCRIPT = '#!/usr/bin/env bash\ncode=$(head -1 exit-codes)\nsed -i 1d exit-codes\nexit "$code"\n'
JOB_TOML = "[input]\npath = 'sample://edges'\n[output]\npath = 'out'\nreport = false\n[steps.svd]\nrank = 2\n"


def install_fake_srun(directory, script, **variables):
    """Write `script` to `directory` as `srun`, and return an environment with `directory` on PATH and `variables`."""
    (directory / "srun").write_text(script)
    (directory / "srun").chmod(0o755)
    environment = build_environment(SLURM_JOB_ID="42", SLURM_CPUS_PER_TASK="1", **variables)
    return environment | {"PATH": f"{directory}:{environment['PATH']}"}


def test_systemd_units_are_valid_and_command_publishes(tmp_path):
    unit_directory = shutil.copytree(DEPLOY_DIRECTORY / "systemd", tmp_path / "units")
    service_file = unit_directory / "distfactor-nightly.service"
    timer_file = unit_directory / "distfactor-nightly.timer"
    replacements = {"/opt/distfactor": sys.prefix, "/etc/distfactor": tmp_path, "/var/lib/distfactor": tmp_path}
    service_file.write_text(*apply_replacements([service_file.read_text()], replacements))

    def verify_units():
        """Return the exit code and the warnings of `systemd-analyze`, which exits with 0 even for an unknown key."""
        command = [find_tool("systemd-analyze"), "verify", service_file, timer_file]
        process = subprocess.run(command, capture_output=True, text=True)
        return process.returncode, [line for line in process.stderr.splitlines() if "distfactor" in line]

    assert verify_units() == (0, [])
    timer_file.write_text(timer_file.read_text().replace("Persistent", "Persistant"))
    _, warnings = verify_units()
    assert warnings

    service_config = configparser.ConfigParser()
    service_config.read(service_file)
    (tmp_path / "nightly.toml").write_text(JOB_TOML)
    check_output(*shlex.split(service_config["Service"]["ExecStart"]))
    verify_run(distfactor.load(tmp_path / "nightly"))
    assert "distfactor_attempt_exit_code" in (tmp_path / "metrics/nightly.prom").read_text()
    non_retried_codes = service_config["Service"]["RestartPreventExitStatus"]
    retried_errors = {
        error_class.__name__ for error_class, code in EXIT_CODES.items() if str(code) not in non_retried_codes
    }
    assert retried_errors == {"MissingInputError", "ResourceError"}


@pytest.mark.parametrize(
    ("job_toml", "expected_code"), [(JOB_TOML, 0), (JOB_TOML.replace("sample://", ""), 7)], ids=["published", "failed"]
)
def test_slurm_script_runs_as_local_processes(process_manager, tmp_path, job_toml, expected_code):
    directives = dict(re.findall(r"^#SBATCH --([a-z-]+)=(.*)", SLURM_SCRIPT.read_text(), re.MULTILINE))
    assert int(directives["ntasks"]) >= 3 and {"cpus-per-task", "mem-per-cpu"} <= set(directives)
    (tmp_path / "job.toml").write_text(job_toml)
    (tmp_path / "deploy").symlink_to(DEPLOY_DIRECTORY)
    environment = install_fake_srun(
        tmp_path,
        LOCAL_SRUN_SCRIPT,
        SLURM_NTASKS="3",
        SLURM_MEM_PER_CPU="2048",
        DISTFACTOR_INTERFACE="lo",
        DASK_DISTFACTOR__BUCKET_ROWS="2048",
    )

    process = process_manager.start_process(["bash", SLURM_SCRIPT, "job.toml"], env=environment)

    assert process.wait(250) == expected_code, process.read_log()
    log = process.read_log()
    assert "tls://127.0.0.1" in log and "tcp://" not in log and "Traceback" not in log
    assert not list(tmp_path.glob(".distfactor-*"))
    if expected_code == 0:
        assert verify_run(distfactor.load(tmp_path / "out")).rank == 2


@pytest.mark.parametrize(("exit_codes", "attempt_count"), [([4, 0], 2), ([4, 4, 4, 0], 3), ([2, 0], 1)])
def test_slurm_script_retries_exit_code_4(tmp_path, exit_codes, attempt_count):
    (tmp_path / "exit-codes").write_text("".join(f"{code}\n" for code in exit_codes))
    environment = install_fake_srun(tmp_path, STUB_SRUN_SCRIPT, DISTFACTOR_RETRY_DELAY_SECONDS="0")

    process = subprocess.run(["bash", SLURM_SCRIPT, "job.toml"], cwd=tmp_path, env=environment, timeout=60)

    assert process.returncode == exit_codes[attempt_count - 1]
    assert len((tmp_path / "exit-codes").read_text().split()) == len(exit_codes) - attempt_count

#!/usr/bin/env bash
#SBATCH --job-name=distfactor
#SBATCH --ntasks=6
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=2G
#SBATCH --time=04:00:00
#
# One task is the scheduler, one runs the job, and the others are workers. From the project's root, on a shared file
# system, and with distfactor[slurm] in the active environment:
#   sbatch deploy/slurm/job.sbatch jobs/nightly.toml [--date 2027-01-03 …]
# DISTFACTOR_INTERFACE selects the network interface, such as ib0.
set -euo pipefail

# Other users of the cluster can connect to these ports, so Dask requires a TLS key that is generated for this job.
private_directory=$(mktemp -d "$PWD/.distfactor-$SLURM_JOB_ID-XXXXXX")
trap 'rm -rf "$private_directory"' EXIT
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 30 -subj /CN=distfactor \
  -keyout "$private_directory/key.pem" -out "$private_directory/certificate.pem" 2>/dev/null
export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True
export DASK_DISTRIBUTED__COMM__TLS__CA_FILE="$private_directory/certificate.pem"
for role in SCHEDULER WORKER CLIENT; do
  export "DASK_DISTRIBUTED__COMM__TLS__${role}__CERT=$private_directory/certificate.pem"
  export "DASK_DISTRIBUTED__COMM__TLS__${role}__KEY=$private_directory/key.pem"
done

export DASK_LOGGING__DISTRIBUTED="${DASK_LOGGING__DISTRIBUTED:-warning}"

# Slurm runs a copy of this script, so the entry point cannot be found from the script's own path.
entry_script=${DISTFACTOR_SLURM_ENTRY:-deploy/slurm/entry.py}

# Exit code 4 is a failure of the store or the cluster. A retry resumes from the last checkpoint.
for attempt in 1 2 3; do
  exit_code=0
  srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 \
    python "$entry_script" "$private_directory/scheduler-$attempt.json" "$@" || exit_code=$?
  if ((exit_code != 4 || attempt == 3)); then exit "$exit_code"; fi
  sleep "${DISTFACTOR_RETRY_DELAY_SECONDS:-120}"
done

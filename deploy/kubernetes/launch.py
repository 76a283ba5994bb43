"""Runs a DaskJob to completion, prints the runner pod's log, deletes the DaskJob, and exits with the job's exit code.

Usage: python launch.py DASKJOB.yaml
"""

import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from kubernetes import client, config
from urllib3 import Retry

POLL_INTERVAL_SECONDS = float(os.environ.get("POLL_SECONDS", 5))
START_TIMEOUT_SECONDS = float(os.environ.get("START_SECONDS", 1800))
UNAVAILABLE_EXIT_CODE = 4  # distfactor's exit code for an unavailable cluster
INTERRUPT_EXIT_CODE = 130


def call_ignoring_not_found(api_method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call the Kubernetes `api_method` with a timeout, and return None if the resource does not exist."""
    try:
        return api_method(*arguments, _request_timeout=60, **options)
    except client.ApiException as error:
        if error.status != 404:
            raise
        return None


class DaskJobLauncher:
    """Manages one execution of the DaskJob in `manifest`. The runner is the pod that runs the job's Dask client."""

    def __init__(self, manifest: dict[str, Any], namespace: str) -> None:
        configuration = client.Configuration.get_default_copy()
        # Retry, so that a restart of the API server does not abort a running job.
        configuration.retries = Retry(12, backoff_factor=1, status_forcelist=(429, 500, 502, 503, 504))
        api_client = client.ApiClient(configuration)
        self.custom_objects_api = client.CustomObjectsApi(api_client)
        self.core_api = client.CoreV1Api(api_client)
        self.manifest = manifest
        self.name = manifest["metadata"]["name"]
        self.runner_name = f"{self.name}-runner"
        self.namespace = namespace
        self.collection = (*manifest["apiVersion"].split("/"), namespace, "daskjobs")

    def run_job(self) -> int:
        """Create the DaskJob, wait for it, delete it, and return its exit code."""
        self.delete_job()  # a DaskJob may remain from a launcher that was killed
        start_deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while self.get_job_status() is not None:
            if time.monotonic() > start_deadline:
                return self.report_failure("is still being deleted. Is the Dask operator running?")
            time.sleep(POLL_INTERVAL_SECONDS)
        try:
            self.custom_objects_api.create_namespaced_custom_object(*self.collection, self.manifest)
            return self.wait_for_job(start_deadline)
        except SystemExit:  # raised by the SIGTERM handler
            print(f"Terminated. Deleting DaskJob {self.name}.", file=sys.stderr)
            raise
        finally:
            self.delete_job()

    def wait_for_job(self, start_deadline: float) -> int:
        """Poll the DaskJob until completion, and return its exit code. The runner must start by `start_deadline`."""
        has_started = False
        while (job_status := self.get_job_status()) not in ("Successful", "Failed"):
            if job_status is None:
                return self.report_failure("was deleted before it had finished.")
            pod = self.get_runner_pod()
            if pod and pod.status.phase in ("Succeeded", "Failed"):  # the operator may be unavailable
                break
            if has_started and pod is None:  # the operator would leave the DaskJob running indefinitely
                return self.report_failure("lost its runner pod.")
            has_started = has_started or (pod is not None and pod.status.phase == "Running")
            if not has_started and time.monotonic() > start_deadline:
                return self.report_failure(
                    f"did not start within {START_TIMEOUT_SECONDS:g} s. Check the operator and the image."
                )
            time.sleep(POLL_INTERVAL_SECONDS)
        self.print_runner_log()
        exit_code = self.get_exit_code(job_status)
        print(f"DaskJob {self.name} finished with exit code {exit_code}.", file=sys.stderr)
        return exit_code

    def print_runner_log(self) -> None:
        """Copy the log of the runner pod to standard output."""
        try:
            response = self.core_api.read_namespaced_pod_log(self.runner_name, self.namespace, _preload_content=False)
            sys.stdout.buffer.write(response.data)
        except client.ApiException as error:
            print(f"The runner's log is not available: {error.reason}", file=sys.stderr)

    def get_exit_code(self, job_status: str) -> int:
        """Return the maximum exit code of the runner's containers, or derive it from `job_status` if none exited."""
        pod = self.get_runner_pod()
        container_statuses = (pod and pod.status.container_statuses) or ()
        exit_codes = [status.state.terminated.exit_code for status in container_statuses if status.state.terminated]
        return max(exit_codes, default=0 if job_status == "Successful" else UNAVAILABLE_EXIT_CODE)

    def get_runner_pod(self) -> Any:
        """Return the runner pod, or None if it does not exist."""
        return call_ignoring_not_found(self.core_api.read_namespaced_pod, self.runner_name, self.namespace)

    def get_job_status(self) -> str | None:
        """Return the `jobStatus` of the DaskJob, or None if the DaskJob does not exist."""
        job = call_ignoring_not_found(self.custom_objects_api.get_namespaced_custom_object, *self.collection, self.name)
        return job and job.get("status", {}).get("jobStatus", "")

    def delete_job(self) -> None:
        """Request the deletion of the DaskJob and its pods. A DaskJob that does not exist is ignored."""
        delete_object = self.custom_objects_api.delete_namespaced_custom_object
        call_ignoring_not_found(delete_object, *self.collection, self.name, propagation_policy="Foreground")

    def report_failure(self, reason: str) -> int:
        """Print `reason` as an error about the DaskJob, and return the exit code for an unavailable cluster."""
        print(f"Error: DaskJob {self.name} {reason}", file=sys.stderr)
        return UNAVAILABLE_EXIT_CODE


def main(manifest_path: str) -> int:
    """Run the DaskJob in the YAML file at `manifest_path`, and return its exit code."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(INTERRUPT_EXIT_CODE))
    if "KUBECONFIG" in os.environ:
        config.load_kube_config()
    else:
        config.load_incluster_config()
    manifest = yaml.safe_load(Path(manifest_path).read_text())
    # With this pod as its owner, Kubernetes garbage-collects the DaskJob if the pod is force-deleted.
    owner = {"apiVersion": "v1", "kind": "Pod", "name": os.environ["POD_NAME"], "uid": os.environ["POD_UID"]}
    manifest["metadata"]["ownerReferences"] = [owner]
    return DaskJobLauncher(manifest, os.environ["POD_NAMESPACE"]).run_job()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

"""Tests of the manifests against their schemas, and on a real API server without nodes, with a simulated operator."""

import json
import subprocess
from importlib import resources

import jsonschema
import kubernetes_validate
import pytest
import yaml
from kubernetes import client, config

from tests.deploy.support import (
    DEPLOY_DIRECTORY,
    ProcessManager,
    apply_replacements,
    build_environment,
    check_output,
    find_free_ports,
    find_tool,
)
from tests.support import wait_until

MANIFEST_DIRECTORY = DEPLOY_DIRECTORY / "kubernetes"
CRD_FILE = resources.files("dask_kubernetes") / "operator/deployment/helm/dask-kubernetes-operator/crds/daskjob.yaml"
NAMESPACE = "distfactor"
JOB_NAME = "distfactor-nightly"
RUNNER_NAME = "distfactor-nightly-runner"
DASKJOB_COLLECTION = ("kubernetes.dask.org", "v1", NAMESPACE, "daskjobs")
LAUNCHER_ACCOUNT = f"system:serviceaccount:{NAMESPACE}:distfactor-launcher"


def load_manifest(filename, old_text="", new_text=""):
    """Parse the manifest `filename`, after replacing `old_text` with `new_text` in its text."""
    return yaml.safe_load((MANIFEST_DIRECTORY / filename).read_text().replace(old_text, new_text))


def forbid_unknown_keys(schema):
    """Modify and return the JSON `schema`, so that it rejects the unknown keys that Kubernetes would silently drop."""
    for child in [*schema.get("properties", {}).values(), *filter(None, [schema.get("items")])]:
        forbid_unknown_keys(child)
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return schema


class LocalControlPlane:
    """etcd and a Kubernetes API server on loopback, with the manifests applied."""

    def __init__(self, process_manager):
        self.process_manager = process_manager
        self.directory = process_manager.directory
        etcd_port, peer_port, api_port = find_free_ports(3)
        etcd_url = f"http://127.0.0.1:{etcd_port}"
        self._start_etcd(etcd_url, f"http://127.0.0.1:{peer_port}")
        self._start_api_server(etcd_url, api_port)
        for user in ("admin", "launcher"):
            self._write_kubeconfig(user, api_port)
        wait_until(lambda: self.run_kubectl("get", "--raw", "/readyz").returncode == 0, 120)
        self.run_kubectl("create", "--filename", CRD_FILE)
        self.apply_process = self.run_kubectl("apply", "--validate=strict", "-k", MANIFEST_DIRECTORY)
        wait_until(lambda: self.run_kubectl("get", "daskjobs").returncode == 0)
        api_client = config.new_client_from_config(str(self.directory / "admin"))
        self.custom_objects_api = client.CustomObjectsApi(api_client)
        self.core_api = client.CoreV1Api(api_client)

    def run_kubectl(self, *arguments, user="admin", **options):
        """Run `kubectl` with `arguments` as `user`, and return the completed process."""
        command = [
            find_tool("kubectl"),
            f"--kubeconfig={self.directory / user}",
            f"--cache-dir={self.directory}/cache",
            *arguments,
        ]
        return subprocess.run(command, capture_output=True, text=True, **options)

    def list_daskjobs(self):
        return self.custom_objects_api.list_namespaced_custom_object(*DASKJOB_COLLECTION)["items"]

    def _start_etcd(self, client_url, peer_url):
        """Start a single-member etcd cluster that listens on `client_url` and `peer_url`."""
        self.process_manager.start_process(
            [
                find_tool("etcd"),
                f"--listen-client-urls={client_url}",
                f"--advertise-client-urls={client_url}",
                f"--listen-peer-urls={peer_url}",
                f"--initial-advertise-peer-urls={peer_url}",
                f"--initial-cluster=default={peer_url}",
            ]
        )

    def _start_api_server(self, etcd_url, port):
        """Start an API server on `port`, with static tokens for the users `admin` and `launcher`."""
        check_output("openssl", "genrsa", "-out", self.directory / "accounts.key")
        (self.directory / "tokens.csv").write_text(f"admin,admin,1,system:masters\nlauncher,{LAUNCHER_ACCOUNT},2\n")
        flags = {
            "etcd-servers": etcd_url,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": port,
            "cert-dir": ".",
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.0.0.0/24",
            "service-account-issuer": "https://127.0.0.1",
            "service-account-key-file": "accounts.key",
            "service-account-signing-key-file": "accounts.key",
            "token-auth-file": "tokens.csv",
            "authorization-mode": "RBAC",
            # These two features require controllers that do not run here.
            "disable-admission-plugins": "ServiceAccount",
            "enable-garbage-collector": "false",
        }
        arguments = [f"--{name}={value}" for name, value in flags.items()]
        self.process_manager.start_process([find_tool("kube-apiserver"), *arguments])

    def _write_kubeconfig(self, user, port):
        """Write a kubeconfig file named after `user`, for the API server on `port`."""
        cluster = {
            "server": f"https://127.0.0.1:{port}",
            "certificate-authority": str(self.directory / "apiserver.crt"),
        }
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": user}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": NAMESPACE}}],
            "current-context": "test",
        }
        (self.directory / user).write_text(json.dumps(kubeconfig))


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    """A `LocalControlPlane` whose processes are killed after the tests of this module."""
    process_manager = ProcessManager(tmp_path_factory.mktemp("kubernetes"))
    try:
        yield LocalControlPlane(process_manager)
    finally:
        process_manager.kill_processes()


def test_daskjob_matches_operator_schema():
    definition = yaml.load(CRD_FILE.read_text(), yaml.CSafeLoader)["spec"]
    (version,) = definition["versions"]
    spec_schema = version["schema"]["openAPIV3Schema"]["properties"]["spec"]
    validator = jsonschema.Draft4Validator(forbid_unknown_keys(spec_schema))
    job = load_manifest("daskjob.yaml")
    assert (job["apiVersion"], job["kind"]) == (f"{definition['group']}/{version['name']}", definition["names"]["kind"])
    assert set(job) == {"apiVersion", "kind", "metadata", "spec"}
    validator.validate(job["spec"])
    for key in ("replicas", "restartPolicy", "readinessProbe", "targetPort", "runAsNonRoot", "claimName"):
        assert not validator.is_valid(load_manifest("daskjob.yaml", key, key.lower() + "x")["spec"])


def test_kustomized_manifests_match_kubernetes_schemas():
    documents = list(yaml.safe_load_all(check_output(find_tool("kubectl"), "kustomize", MANIFEST_DIRECTORY)))
    assert {"CronJob", "NetworkPolicy", "Role", "RoleBinding"} <= {document["kind"] for document in documents}
    for document in documents:
        kubernetes_validate.validate(document, "1.31", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(load_manifest("cronjob.yaml", "backoffLimit", "backofLimit"), "1.31", strict=True)


def test_manifest_names_and_selectors_match_operator_pods():
    from dask_kubernetes.operator.controller import controller

    job = load_manifest("daskjob.yaml")
    cluster_spec = job["spec"]["cluster"]["spec"]
    runner_pod = controller.build_job_pod_spec(JOB_NAME, JOB_NAME, NAMESPACE, job["spec"]["job"]["spec"], {}, {})
    scheduler_deployment = controller.build_scheduler_deployment_spec(
        JOB_NAME, cluster_spec["scheduler"]["spec"], {}, {}
    )
    worker_deployment = controller.build_worker_deployment_spec(
        JOB_NAME, NAMESPACE, JOB_NAME, "0", cluster_spec["worker"]["spec"], {}, {}
    )
    pods = [runner_pod, scheduler_deployment["spec"]["template"], worker_deployment["spec"]["template"]]
    _, network_policy = yaml.safe_load_all((MANIFEST_DIRECTORY / "network-policy.yaml").read_text())

    def match_pods(selector):
        """Return, for each of `pods`, whether its labels match `selector`."""
        return [selector.items() <= pod["metadata"]["labels"].items() for pod in pods]

    assert job["metadata"]["name"] == JOB_NAME and runner_pod["metadata"]["name"] == RUNNER_NAME
    assert match_pods(network_policy["spec"]["podSelector"]["matchLabels"]) == [True, True, True]
    assert match_pods(cluster_spec["scheduler"]["service"]["selector"]) == [False, True, False]
    for pod in pods:
        (container,) = pod["spec"]["containers"]
        defined_variables = {f"$({variable['name']})" for variable in container.get("env", ())}
        used_variables = {argument for argument in container["command"] + container["args"] if "$" in argument}
        assert used_variables <= defined_variables


def test_api_server_admits_all_pods_under_restricted_policy(control_plane):
    assert (control_plane.apply_process.returncode, control_plane.apply_process.stderr) == (0, "")
    spec = load_manifest("daskjob.yaml")["spec"]
    launcher_template = load_manifest("cronjob.yaml")["spec"]["jobTemplate"]["spec"]["template"]
    for template in (spec["job"], *spec["cluster"]["spec"].values(), launcher_template):
        pod = {"metadata": {"name": "trial"}, "spec": template["spec"]}
        control_plane.core_api.create_namespaced_pod(NAMESPACE, pod, dry_run="All", field_validation="Strict")
    del pod["spec"]["securityContext"]
    with pytest.raises(client.ApiException, match="violates PodSecurity"):
        control_plane.core_api.create_namespaced_pod(NAMESPACE, pod, dry_run="All")


def test_launcher_role_has_minimal_permissions(control_plane):
    def query_permission(*request):
        """Return the output of `kubectl auth can-i` for `request` as the launcher, which is yes or no."""
        return control_plane.run_kubectl("auth", "can-i", *request, user="launcher").stdout.strip()

    assert query_permission("delete", f"daskjobs/{JOB_NAME}") == "yes"
    assert query_permission("get", f"pods/{RUNNER_NAME}", "--subresource=log") == "yes"
    for request in [("delete", "daskjobs/other"), ("create", "pods"), ("get", "secrets"), ("list", "pods")]:
        assert query_permission(*request) == "no", request


@pytest.mark.parametrize(
    ("scenario", "expected_code", "expected_message"),
    [
        ("Successful", 0, f"DaskJob {JOB_NAME} finished with exit code 0."),
        ("Failed", 6, f"DaskJob {JOB_NAME} finished with exit code 6."),
        ("no operator", 4, "did not start"),
        ("terminated", 130, f"Terminated. Deleting DaskJob {JOB_NAME}."),
    ],
)
def test_launcher_waits_for_daskjob_and_propagates_exit_code(
    control_plane, process_manager, scenario, expected_code, expected_message
):
    core_api = control_plane.core_api
    custom_objects_api = control_plane.custom_objects_api
    (container,) = load_manifest("cronjob.yaml")["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    variable_names = [variable["name"] for variable in container["env"]]
    variables = dict(zip(variable_names, ["launcher", NAMESPACE, "1234"], strict=True))
    variables |= {"KUBECONFIG": str(control_plane.directory / "launcher"), "POLL_SECONDS": "0.05"}
    if scenario == "no operator":
        variables["START_SECONDS"] = "1"
    # Simulate the orphaned DaskJob of a killed launcher.
    custom_objects_api.create_namespaced_custom_object(*DASKJOB_COLLECTION, load_manifest("daskjob.yaml"))
    replacements = {"/launch.py": MANIFEST_DIRECTORY / "launch.py", "/config": MANIFEST_DIRECTORY}
    command = apply_replacements(container["command"], replacements)

    launcher = process_manager.start_process(command, env=build_environment(**variables))

    if scenario != "no operator":  # that DaskJob exists only for `START_SECONDS`
        (job,) = wait_until(
            lambda: [job for job in control_plane.list_daskjobs() if "ownerReferences" in job["metadata"]]
        )
        assert job["spec"]["job"] == load_manifest("daskjob.yaml")["spec"]["job"]
    if scenario == "terminated":
        launcher.terminate()
    elif scenario != "no operator":
        runner_pod = {"metadata": {"name": RUNNER_NAME}, "spec": job["spec"]["job"]["spec"]}
        core_api.create_namespaced_pod(NAMESPACE, runner_pod)
        assert launcher.poll() is None
        required_fields = {"name": "job", "image": "", "imageID": "", "ready": False, "restartCount": 0}
        pod_status = {"containerStatuses": [{**required_fields, "state": {"terminated": {"exitCode": expected_code}}}]}
        core_api.patch_namespaced_pod_status(RUNNER_NAME, NAMESPACE, {"status": pod_status})
        custom_objects_api.patch_namespaced_custom_object_status(
            *DASKJOB_COLLECTION, JOB_NAME, {"status": {"jobStatus": scenario}}
        )
    assert launcher.wait(60) == expected_code, launcher.read_log()
    assert expected_message in launcher.read_log() and "Forbidden" not in launcher.read_log()
    assert control_plane.list_daskjobs() == []
    control_plane.run_kubectl("delete", "pod", RUNNER_NAME, "--ignore-not-found")

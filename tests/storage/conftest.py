"""Fixtures for the storage tests: an S3 server with fault injection, the command line, and results to save."""

import logging
import re
import threading
import uuid
from urllib.parse import unquote

import dask.config
import fsspec
import pytest
from click.testing import CliRunner
from moto.core.models import DEFAULT_ACCOUNT_ID
from moto.moto_server.werkzeug_app import create_backend_app
from moto.s3.models import s3_backends
from werkzeug.serving import make_server

import distfactor
from distfactor.cli import cli
from tests.support import generate_planted_edges


class FaultInjectingS3:
    """moto's S3 server on loopback, with hooks that fail or observe requests.

    Requests are serialized, and are passed to the hooks as `METHOD /bucket/key?query RANGE`.
    """

    def __init__(self):
        self._application = create_backend_app("s3")
        self._lock = threading.Lock()
        self.server = make_server("127.0.0.1", 0, self._handle_request, threaded=True)
        self.endpoint_url = f"http://127.0.0.1:{self.server.server_port}"
        self.reset_hooks()

    def reset_hooks(self):
        """Restore the default hooks, which fail no request, and reset `error` and `failure_count`."""
        self.should_fail = lambda request: False
        self.after_request = lambda request: None
        self.error = "503 Service Unavailable", "ServiceUnavailable"
        self.failure_count = 0

    def fail_requests(self, pattern):
        """Respond with `self.error` to every request that matches the regular expression `pattern`."""
        self.should_fail = re.compile(pattern).match

    def create_bucket(self):
        """Create a bucket with a random name, and make it the current bucket."""
        self.bucket = f"bucket-{uuid.uuid4().hex[:12]}"
        self.url = f"s3://{self.bucket}"
        fsspec.filesystem("s3").mkdir(self.bucket)

    def get_objects(self):
        """Return the content of the current bucket by key, without sending a request."""
        keys = s3_backends[DEFAULT_ACCOUNT_ID]["aws"].get_bucket(self.bucket).keys
        return {name: keys[name].value for name in list(keys)}

    def _handle_request(self, environ, start_response):
        """Handle one WSGI request: respond with `self.error` if `should_fail` is true, and otherwise call moto."""
        request = unquote("{REQUEST_METHOD} {PATH_INFO}?{QUERY_STRING} ".format(**environ))
        request += environ.get("HTTP_RANGE", "")
        with self._lock:
            if self.should_fail(request):
                self.failure_count += 1
                environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
                start_response(self.error[0], [("Content-Type", "application/xml")])
                return [f"<Error><Code>{self.error[1]}</Code><Message>Injected.</Message></Error>".encode()]
            response = list(self._application(environ, start_response))
            self.after_request(request)
            return response


@pytest.fixture(scope="package")
def faulty_s3_server():
    """A `FaultInjectingS3` that serves requests on a background thread."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    store = FaultInjectingS3()
    threading.Thread(target=store.server.serve_forever, args=(0.05,), daemon=True).start()
    yield store
    store.server.shutdown()


@pytest.fixture
def faulty_s3(faulty_s3_server, monkeypatch):
    """The `FaultInjectingS3` server with a new bucket, and with botocore's and distfactor's retries disabled."""
    options = {"endpoint_url": faulty_s3_server.endpoint_url, "key": "dummy-key", "secret": "dummy-secret"}
    options |= {"client_kwargs": {"region_name": "eu-west-1"}, "config_kwargs": {"retries": {"max_attempts": 0}}}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    faulty_s3_server.reset_hooks()
    faulty_s3_server.create_bucket()
    with dask.config.set({"distfactor.store-retry-seconds": 0}):
        yield faulty_s3_server
    faulty_s3_server.reset_hooks()


@pytest.fixture
def invoke_cli(tmp_path, monkeypatch):
    """A function that runs a command line in this process, with `tmp_path` as the current directory."""
    monkeypatch.chdir(tmp_path)
    return lambda line: CliRunner().invoke(cli, line.split(), catch_exceptions=False)


@pytest.fixture(scope="package")
def results():
    """Three rank-2 SVD results of different graphs on the same 300 nodes."""
    return [distfactor.svd(generate_planted_edges(seed=seed), 2) for seed in range(3)]

"""The explorer's access control, life cycle, index cache and command."""

import os
import signal
import subprocess
import sys
import threading
from urllib.parse import urlsplit

import psutil
import pytest

import distfactor
from distfactor.explorer import source
from distfactor.explorer.tasks import PendingError, TaskQueue
from tests.explorer.support import build_url, fetch_page, send_request
from tests.support import COMMAND, generate_planted_edges, invoke_command, is_listening, wait_until


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with `edges.parquet`, and its saved `result`."""
    directory = tmp_path_factory.mktemp("explorer")
    generate_planted_edges().to_parquet(directory / "edges.parquet")
    distfactor.vsp(distfactor.read_graph(directory / "edges.parquet"), 3).save(directory / "result")
    return directory


@pytest.fixture(scope="module")
def explorer(directory):
    with distfactor.explore(directory / "result") as explorer:
        yield explorer


def test_server_listens_only_on_loopback(explorer):
    port = urlsplit(explorer.url).port
    sockets = [
        item for item in psutil.Process().net_connections() if item.status == "LISTEN" and item.laddr.port == port
    ]
    assert [item.laddr.ip for item in sockets] == ["127.0.0.1"]


@pytest.mark.parametrize("page", ["", "node", "search", "suggestions", "community", "runs", "local", "unknown"])
@pytest.mark.parametrize("token_argument", ["", "token=", "token=wrong", "token=%C3%A9"])
def test_request_without_the_token_is_forbidden(explorer, page, token_argument):
    origin, token = explorer.url.split("?token=")
    reply = send_request(f"{origin}{page}?id=1&q=1&download=members-nodes&{token_argument}")
    assert reply.status == 403
    assert token not in reply.text


@pytest.mark.parametrize(
    ("host", "status"), [("localhost:1", 200), ("example.invalid", 400), ("localhost.example.invalid", 400)]
)
def test_host_header_must_be_loopback(explorer, host, status):
    assert send_request(explorer.url, headers={"Host": host}).status == status


def test_only_reading_methods_are_allowed_and_the_policy_is_strict(explorer):
    assert send_request(explorer.url, method="POST", data=b"").status == 405
    headers = send_request(explorer.url).headers
    assert headers["Content-Security-Policy"].startswith("default-src 'none'")
    assert "unsafe" not in headers["Content-Security-Policy"]
    assert headers["Referrer-Policy"] == "no-referrer"


@pytest.mark.parametrize(
    ("page", "arguments", "status"),
    [
        ("node", {}, 404),
        ("node", {"id": "1", "side": "targets"}, 404),
        ("node", {"id": "9" * 5000}, 404),
        ("community", {"id": "4"}, 404),
        ("community", {"id": "1", "download": "../summary.json"}, 404),
        ("community", {"id": "1", "members-nodes": "99999"}, 200),
        ("community", {"id": "1", "members-nodes": "-x", "endpoint": "a", "self": "b"}, 200),
        ("search", {"q": "\0"}, 200),
        ("suggestions", {}, 200),
        ("local", {"seed": "1"}, 404),
        ("runs", {}, 404),
        ("unknown", {}, 404),
    ],
)
def test_invalid_arguments_get_a_page(explorer, page, arguments, status):
    assert fetch_page(build_url(explorer, page, **arguments)).status == status


def test_close_frees_the_port_and_a_used_port_is_an_error(directory):
    explorer = distfactor.explore(directory / "result")
    port = urlsplit(explorer.url).port
    assert explorer.url in explorer._repr_html_()
    with pytest.raises(distfactor.ResourceError, match=f"port {port}"):
        distfactor.explore(directory / "result", port=port)
    explorer.close()
    explorer.close()
    assert not is_listening(port)
    assert repr(explorer) == "<Explorer: closed>"


def test_large_result_keeps_indexes_in_the_cache_until_they_expire(directory, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_MIN_CACHED_NODE_COUNT", 0)
    monkeypatch.setattr(source.platformdirs, "user_cache_path", lambda name: tmp_path)
    (expired_directory := tmp_path / "indexes" / "expired").mkdir(parents=True)
    os.utime(expired_directory, (0, 0))
    with distfactor.explore(directory / "result") as explorer:
        fetch_page(build_url(explorer, "node", id=1))
    assert [*tmp_path.glob("indexes/*/z1-cosines-v1/index.json")]
    assert len([*tmp_path.glob("indexes/*")]) == 1


def test_invalid_inputs_are_rejected_before_serving(directory, monkeypatch):
    result_directory = directory / "result"
    with pytest.raises(distfactor.InputError, match="inside"):
        distfactor.explore(result_directory, index_dir=result_directory / "indexes")
    with pytest.raises(distfactor.InputError, match="bipartite"):
        distfactor.explore(result_directory, graph=distfactor.read_graph(generate_planted_edges(), kind="bipartite"))
    assert "Also pass --graph" in invoke_command("explore", result_directory, "--kind", "directed").stderr
    assert invoke_command("explore", directory / "missing").stderr.startswith("Error:")
    monkeypatch.setitem(sys.modules, "waitress", None)
    monkeypatch.delitem(sys.modules, "distfactor.explorer.http_server", raising=False)
    assert "distfactor[explorer]" in invoke_command("explore", result_directory).stderr


def test_failed_task_raises_until_its_error_expires_and_then_runs_again(monkeypatch):
    queue = TaskQueue(capacity=1)
    with pytest.raises(PendingError, match="Dividing"):
        queue.get_result("key", "Dividing", lambda: 1 / 0)
    threading.Thread(target=queue.run_tasks).start()
    assert queue.submit_task("key", int).exception()
    for retention_seconds in (3600, 3600, 0):
        monkeypatch.setattr("distfactor.explorer.tasks._ERROR_RETENTION_SECONDS", retention_seconds)
        with pytest.raises(ZeroDivisionError):
            queue.get_result("key", "Dividing", int)
    assert queue.submit_task("key", lambda: 1).result() == 1
    queue.close()


def test_command_serves_until_it_is_interrupted(directory):
    command = [*COMMAND, "explore", directory / "result", "--graph", directory / "edges.parquet", "-q"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[1]
            assert 'class="link-map"' in fetch_page(url).text
        finally:
            process.send_signal(signal.SIGTERM)
        wait_until(lambda: process.poll() is not None)
        assert process.returncode == 0
        assert [line for line in process.stderr if not line.startswith("Compiling kernels")] == []

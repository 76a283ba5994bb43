"""Helpers that run the deployments' commands as local processes on loopback."""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

PROJECT_ROOT = Path(__file__).parents[2]
DEPLOY_DIRECTORY = PROJECT_ROOT / "deploy"


def find_tool(name):
    """Return the path of the program `name`, or skip the test if it is not installed.

    CI installs the programs and sets DISTFACTOR_TEST_TOOLS. With that variable, a missing program fails the test.
    """
    tools_directory = os.environ.get("DISTFACTOR_TEST_TOOLS")
    path = shutil.which(name, path=os.pathsep.join(filter(None, [tools_directory, os.environ["PATH"]])))
    if not path:
        abort_test = pytest.fail if tools_directory else pytest.skip
        abort_test(f"{name} is not installed")
    return path


def check_output(*command, **options):
    """Run `command`, assert that it succeeds, and return its standard output."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=200, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


def find_free_ports(port_count):
    """Return `port_count` distinct unused ports on loopback."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(port_count)]
        return [server_socket.getsockname()[1] for server_socket in sockets]


def apply_replacements(texts, replacements):
    """Return `texts` with each key of `replacements` replaced by its value. The longest matching key has priority."""
    pattern = re.compile("|".join(map(re.escape, sorted(replacements, key=len, reverse=True))))
    return [pattern.sub(lambda match: str(replacements[match[0]]), text) for text in texts]


def build_environment(**variables):
    """Return `os.environ` with `variables` added, and this interpreter's script directory first on PATH."""
    return os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"} | variables


class ProcessManager:
    """Starts background processes in `directory`, and tracks them for `kill_processes`."""

    def __init__(self, directory):
        self.directory = directory
        self.processes = []

    def start_process(self, command, **options):
        """Start `command`, and return its `Popen`, with a `read_log()` method that returns its output so far."""
        log_path = self.directory / f"process-{len(self.processes)}.log"
        options = {"env": build_environment(), "cwd": self.directory, **options}
        with log_path.open("w") as stream:
            process = subprocess.Popen(list(map(str, command)), stdout=stream, stderr=stream, **options)
        process.read_log = log_path.read_text
        self.processes.append(process)
        return process

    def kill_processes(self):
        """Kill each process that is still running, with its descendants, in reverse order of creation."""
        for process in reversed(self.processes):
            if process.poll() is None:
                root_process = psutil.Process(process.pid)
                for tree_process in [root_process, *root_process.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        tree_process.kill()
                process.wait()

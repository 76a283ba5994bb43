"""The package installs into a new environment, and runs outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urljoin

import pytest

import distfactor
from tests.explorer.support import send_request
from tests.support import generate_planted_edges

ROOT = Path(__file__).parents[1]
UV_COMMAND = [sys.executable, "-m", "uv", "--quiet", "--no-python-downloads"]
# Root ignores file permissions unless it drops CAP_DAC_OVERRIDE.
DROP_PRIVILEGES_PREFIX = (
    ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []
)


def run_checked_command(*command, **options):
    """Run `command`, assert that its exit code is 0, and return its stripped stdout."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A wheel and a git URL, both built from the working tree."""
    directory = tmp_path_factory.mktemp("sources")
    repository = directory / "repository"
    shutil.copytree(ROOT / "distfactor", repository / "distfactor", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git_config_arguments = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    for arguments in (["init"], ["add", "."], [*git_config_arguments, "commit", "-m", "Test"]):
        run_checked_command("git", *arguments, cwd=repository)
    run_checked_command(*UV_COMMAND, "build", "--python", sys.executable, "--out-dir", directory, repository)
    return {"wheel": next(directory.glob("*.whl")).as_uri(), "git": f"git+{repository.as_uri()}"}


def find_python(version):
    """Return the path of an installed interpreter of Python `version`, or skip the test if there is none."""
    pyenv_root = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    search_path = os.pathsep.join([*map(str, pyenv_root.glob(f"versions/{version}*/bin")), os.environ["PATH"]])
    process = subprocess.run(
        [*UV_COMMAND[:3], "python", "find", "--system", version],
        capture_output=True,
        text=True,
        env=os.environ | {"PATH": search_path},
    )
    return process.stdout.strip() or pytest.skip(f"Python {version} is not installed")


def read_files(package_directory):
    """Return the content of every file below `package_directory`, by relative path."""
    return {
        path.relative_to(package_directory): path.read_bytes()
        for path in package_directory.rglob("*")
        if path.is_file()
    }


def copy_kernel_cache(package_directory):
    """Copy the checkout's compiled kernels into `package_directory`, except those of one module that the demo uses."""
    for path in (ROOT / "distfactor").rglob("*.nb[ci]"):
        if not path.name.startswith("id_hashing."):
            target_path = package_directory / path.relative_to(ROOT / "distfactor")
            target_path.parent.mkdir(exist_ok=True, parents=True)
            with suppress(FileNotFoundError):  # a concurrent test may delete a stale file
                shutil.copy(path, target_path)


def check_explorer(result_directory, **options):
    """Assert that `distfactor explore`, started with the `Popen` `options`, serves a page and its static files."""
    distfactor.vsp(distfactor.read_graph(generate_planted_edges()), 3).save(result_directory)
    with subprocess.Popen(
        ["distfactor", "explore", result_directory], stdout=subprocess.PIPE, text=True, **options
    ) as process:
        try:
            url = process.stdout.readline().split()[1]
            html = send_request(url).text
            assert 'class="treemap"' in html
            static_paths = set(re.findall(r'"(\./static/[^"]+)"', html))
            assert [send_request(urljoin(url, path)).status for path in static_paths] == [200] * 3
        finally:
            process.kill()


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("version", "source", "read_only"), [("3.14", "git", False), ("3.15", "wheel", True)])
def test_demo_runs_from_new_installation(sources, tmp_path, version, source, read_only):
    """The wheel and the git URL install the same files, the demo caches its kernels, and the explorer runs.

    Compilation is slow, so only the read-only installation starts with an empty kernel cache.
    """
    venv_directory, home_directory = tmp_path / "environment", tmp_path / "home"
    run_checked_command(*UV_COMMAND, "venv", "--python", find_python(version), venv_directory)
    package_directory = venv_directory / f"lib/python{version}/site-packages/distfactor"
    installed_files = []
    for name in sorted(sources, key=source.__eq__):
        run_checked_command(
            *UV_COMMAND,
            "pip",
            "install",
            "--python",
            venv_directory,
            "--reinstall-package",
            "distfactor",
            f"distfactor[explorer] @ {sources[name]}",
        )
        installed_files.append(read_files(package_directory))
    assert installed_files[0] == installed_files[1]
    assert {Path("py.typed"), Path("viz/html/templates/report.html")} <= set(installed_files[0])

    home_directory.mkdir()
    environment_variables = {
        "HOME": str(home_directory),
        "PATH": os.pathsep.join([str(venv_directory / "bin"), os.defpath]),
    }
    if read_only:
        for directory in (package_directory, *filter(Path.is_dir, package_directory.rglob("*"))):
            directory.chmod(0o555)
    else:
        copy_kernel_cache(package_directory)
    initial_files = read_files(package_directory)
    assert "of the nodes are in their true block" in run_checked_command(
        *DROP_PRIVILEGES_PREFIX, "distfactor", "demo", cwd=home_directory, env=environment_variables
    )
    assert (read_files(package_directory) == initial_files) == read_only
    assert any((home_directory if read_only else package_directory).rglob("id_hashing.*.nbc")), (
        f"There is no Numba cache file (*.nbc), with read_only={read_only}."
    )
    check_explorer(tmp_path / "result", cwd=home_directory, env=environment_variables)

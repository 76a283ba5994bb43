import pytest
from click.testing import CliRunner

from distfactor.cli import cli


@pytest.fixture
def invoke_cli(tmp_path, monkeypatch):
    """A function that runs `distfactor` in-process, in an empty working directory, and asserts its exit code."""
    monkeypatch.chdir(tmp_path)

    def invoke_cli(command_line, *extra_arguments, expected_code=0):
        result = CliRunner().invoke(cli, [*command_line.split(), *map(str, extra_arguments)], catch_exceptions=False)
        assert result.exit_code == expected_code, result.output
        return result

    return invoke_cli

"""Every `python` and `sh` block of the manual runs, page by page, and every link resolves."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Zero or more `distfactor` commands at the end of a script, without expansions or redirections.
TRAILING_COMMANDS_PATTERN = re.compile(r"""(^distfactor ([\w ,./:=-]|"[^"$`\\\n]*")+(#.*)?\n)*\Z""", re.MULTILINE)


def extract_code_blocks(page):
    """Return `(language, code)` for each `python` or `sh` block of the Markdown file `page`."""
    return re.findall(r"^```(python|sh)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def translate_shell_block(code, page):
    """Return Python code that runs the shell script `code` of `page`.

    Outside the README, the plain `distfactor` commands that end a block run in the page's process, which saves their
    imports.
    """
    script_length = len(code) if page.name == "README.md" else TRAILING_COMMANDS_PATTERN.search(code).start()
    statements = [f"import subprocess; subprocess.run(['bash', '-ec', {code[:script_length]!r}], check=True)"]
    statements += [
        f"from distfactor.cli import cli as _cli; assert not _cli({arguments[1:]!r}, standalone_mode=False)"
        for arguments in (shlex.split(line, comments=True) for line in code[script_length:].splitlines())
    ]
    return "\n".join(statements)


@pytest.mark.parametrize("page", [page for page in PAGES if extract_code_blocks(page)], ids=lambda page: page.name)
def test_code_blocks_of_page_exit_with_code_0(page, tmp_path):
    code_blocks = [
        code if language == "python" else translate_shell_block(code, page)
        for language, code in extract_code_blocks(page)
    ]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    process = subprocess.run(
        [sys.executable, "-c", "\n".join(code_blocks)], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for path, anchor in re.findall(r"]\((?!https?:)([^)#\s]*)(?:#([^)\s]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_reference_page_matches_code():
    expected = runpy.run_path(str(ROOT / "docs" / "reference.py"))["render_page"]()
    assert (ROOT / "docs" / "reference.md").read_text() == expected, "run python docs/reference.py"

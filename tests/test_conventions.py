"""Static checks of the directory layout and the identifier vocabulary."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAX_MODULES_PER_DIRECTORY = 12
SOURCE_FILES = sorted(
    path for name in ("distfactor", "tests", "deploy", "docs") for path in (ROOT / name).rglob("*.py")
)
# An identifier may not contain a word in `FORBIDDEN_WORDS`, nor equal a name in `FORBIDDEN_NAMES`.
FORBIDDEN_WORDS = {"folder", "folders", "wanted", "ours", "theirs", "patience", "shelf", "recipe", "recipes", "census"}
FORBIDDEN_NAMES = {"it", "at", "place", "places", "found", "most", "least", "room", "spare", "own", "site", "sites"}
PUBLIC_NAMES = {("published_run.py", "folder")}  # `Run.folder` is part of the released interface


def iter_defined_names(tree):
    """Yield the line number and name of each function, class, parameter and assignment target in the AST `tree`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.lineno, node.name
        elif isinstance(node, ast.arg):
            yield node.lineno, node.arg
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.lineno, node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.lineno, node.attr


def is_forbidden_name(name):
    """Return whether the identifier `name` is in `FORBIDDEN_NAMES`, or contains one of `FORBIDDEN_WORDS`."""
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)}
    return name.strip("_").lower() in FORBIDDEN_NAMES or not words.isdisjoint(FORBIDDEN_WORDS)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("output_folder", True),
        ("_PATIENCE", True),
        ("BlockShelf", True),
        ("it", True),
        ("hours", False),
        ("item", False),
    ],
)
def test_is_forbidden_name_matches_whole_words(name, expected):
    assert is_forbidden_name(name) == expected


def test_identifiers_use_standard_vocabulary():
    violations = [
        f"{path.relative_to(ROOT)}:{line}: {name}"
        for path in SOURCE_FILES
        for line, name in iter_defined_names(ast.parse(path.read_text()))
        if is_forbidden_name(name) and (path.name, name) not in PUBLIC_NAMES
    ]
    assert not violations, "\n".join(violations)


def test_source_directories_do_not_exceed_module_limit():
    modules = [path for path in (ROOT / "distfactor").rglob("*.py") if not path.name.startswith("__")]
    module_counts = Counter(path.parent for path in modules)
    assert {directory for directory, count in module_counts.items() if count > MAX_MODULES_PER_DIRECTORY} == set()

"""The names that `distfactor.graph` exports."""

import subprocess
import sys

import distfactor.graph


def test_exported_names_resolve_to_functions():
    assert [getattr(distfactor.graph, name).__name__ for name in distfactor.graph.__all__] == distfactor.graph.__all__
    assert not hasattr(distfactor.graph, "missing_name")


def test_package_import_loads_no_submodule():
    program = "import sys, distfactor.graph; print([name for name in sys.modules if 'distfactor.graph.' in name])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"

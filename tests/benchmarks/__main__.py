"""Run a benchmark suite. A suite is a module of this package that defines `main(arguments)`."""

import argparse
from importlib import import_module
from pathlib import Path

from tests.benchmarks.harness import describe_hardware

SUITES = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py") if "\ndef main(" in path.read_text())

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="?", default="matrix", choices=SUITES)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the suite: usually the cases to run")
    options = parser.parse_args()
    print(describe_hardware())
    import_module(f".{options.suite}", __package__).main(options.arguments)

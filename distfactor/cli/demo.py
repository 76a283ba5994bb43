"""`distfactor demo`: an end-to-end run on a generated graph with known blocks."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from ..factors.vsp import vsp
from ..factors.vsp_result import VSPResult
from ..graph.generators.block_model import LABELS_FILENAME, generate
from ..pipeline.execution_context import open_execution_context
from .run_context import build_execution_options, report_progress_and_errors

_NODE_COUNT = 100_000
_EDGE_COUNT = 1_500_000
_BLOCK_COUNT = 8


def build_demo_command(name: str) -> click.Command:
    """Build the `demo` command."""
    help_text = "Generate a graph with planted blocks, factor it, and compare the factors with the true blocks."
    return click.Command(name, params=build_execution_options(), callback=_run_demo, help=help_text)


def _run_demo(**option_values: Any) -> None:
    """Generate a graph in a temporary directory, run `vsp` on it, and print the accuracy of the factor labels."""
    with (
        report_progress_and_errors(option_values["quiet"]),
        open_execution_context(option_values),
        TemporaryDirectory(prefix="distfactor-demo-") as scratch_directory,
    ):
        edges_path = Path(scratch_directory, "edges")
        click.echo(f"Generating {_EDGE_COUNT:,} edges among {_NODE_COUNT:,} nodes in {_BLOCK_COUNT} planted blocks.")
        generate(edges_path, nodes=_NODE_COUNT, edges=_EDGE_COUNT, blocks=_BLOCK_COUNT, ratio=0.05, heavy_tails=True)
        start_time = time.perf_counter()
        result = vsp(edges_path, _BLOCK_COUNT)
        click.echo(f"{result.describe()}\nin {time.perf_counter() - start_time:.1f} s\n")
        _print_accuracy(result, edges_path / LABELS_FILENAME)
        click.echo("To factor another graph: distfactor vsp EDGES --rank auto -o OUT")


def _print_accuracy(result: VSPResult, labels_path: Path) -> None:
    """Print the size, majority block, purity and hubs of each factor of `result`, given the blocks in `labels_path`."""
    import pandas as pd

    nodes = result.nodes[["node", "factor"]].compute().merge(pd.read_parquet(labels_path))
    contingency_table = pd.crosstab(nodes["factor"], nodes["block"])
    factor_sizes = contingency_table.sum(axis=1)
    correct_counts = contingency_table.max(axis=1)
    hub_ids = result.hubs(3).groupby("factor")["node"]
    accuracy_table = pd.DataFrame(
        {
            "nodes": factor_sizes,
            "true block": contingency_table.idxmax(axis=1),
            "purity": (correct_counts / factor_sizes).map("{:.1%}".format),
            "hubs": hub_ids.agg(lambda ids: ", ".join(map(str, ids))),
        }
    )
    click.echo(accuracy_table.rename_axis("factor").reset_index().to_string(index=False))
    click.echo(f"\n{correct_counts.sum() / len(nodes):.1%} of the nodes are in their true block.")

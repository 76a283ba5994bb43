"""Runs the tour notebook in a real Jupyter kernel, and then interrupts and re-executes cells in that kernel."""

import ast
import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import KernelManager

from tests.support import wait_until

TOUR_NOTEBOOK = nbformat.read(Path(__file__).parents[2] / "jobs" / "tour.ipynb", 4)
CODE_CELLS = [cell.source for cell in TOUR_NOTEBOOK.cells if cell.cell_type == "code"]
LONG_RUNNING_CELL = """
import scipy.sparse
path = scipy.sparse.diags_array([np.ones(199_999)] * 2, offsets=[-1, 1])
distfactor.svd(path, 2, tol=1e-12, max_passes=10**7)
"""
INTERRUPT_AT_FIRST_OUTPUT_CELL = """
import threading
def publish_and_interrupt(*arguments, **options):
    if threading.current_thread() is not threading.main_thread():  # the heartbeat, which no signal can interrupt
        return type(publisher).publish(publisher, *arguments, **options)
    del publisher.publish
    publisher.publish(*arguments, **options)
    raise KeyboardInterrupt
publisher = get_ipython().display_pub
publisher.publish = publish_and_interrupt
"""
SESSION_AND_TASK_COUNT_CELL = """
from distfactor.engine.dask_backend.cluster import get_worker_statistics
session_count = sum(statistics["sessions"] for statistics in client.run(get_worker_statistics).values())
session_count + sum(map(len, client.processing().values()))
"""


class KernelClient:
    """A blocking client of the Jupyter kernel that `manager` has started."""

    def __init__(self, manager):
        self.manager = manager
        self.client = manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def run_cell(self, code, interrupt_pattern=None):
        """Execute `code` and return its outputs and display updates in order.

        The kernel is interrupted once, when an HTML output first matches `interrupt_pattern`.
        """
        outputs = []

        def handle_message(message):
            """Append the output in `message` to `outputs`, and interrupt on a match of `interrupt_pattern`."""
            nonlocal interrupt_pattern
            content = message["content"]
            if "data" in content or "text" in content:
                outputs.append(content.get("data") or {"stream": content["text"]})
                if interrupt_pattern and re.search(interrupt_pattern, outputs[-1].get("text/html", "")):
                    self.manager.interrupt_kernel()
                    interrupt_pattern = None
            elif message["msg_type"] == "error":
                outputs.append({"error": content["ename"], "traceback": "\n".join(content["traceback"])})

        self.client.execute_interactive(code, timeout=120, output_hook=handle_message)
        return outputs

    def evaluate_literal(self, code):
        """Execute `code` and return the value of its last expression, which must have a literal `repr`."""
        text = next(output["text/plain"] for output in self.run_cell(code) if set(output) == {"text/plain"})
        return ast.literal_eval(text)


@pytest.fixture(scope="module")
def tour(tmp_path_factory):
    """A kernel that has run the tour notebook, and each cell's outputs. The last cell runs at teardown."""
    directory = tmp_path_factory.mktemp("tour")
    manager = KernelManager(transport="ipc", ip=str(directory / "kernel"))
    manager.start_kernel(cwd=directory)
    try:
        kernel = KernelClient(manager)
        yield kernel, [kernel.run_cell(cell) for cell in CODE_CELLS[:-1]]
        assert not kernel.run_cell(CODE_CELLS[-1])
        kernel.client.stop_channels()
    finally:
        manager.shutdown_kernel()


def test_tour_runs_and_displays_views_and_plots(tour):
    kernel, outputs = tour
    assert not [output["traceback"] for cell in outputs for output in cell if "error" in output]
    for cell, cell_outputs in zip(CODE_CELLS, outputs, strict=False):
        if cell.splitlines()[-1].startswith("plot."):
            assert sum("image/png" in output for output in cell_outputs) == 1, cell
        elif cell.splitlines()[-1].isidentifier():
            assert any('class="distfactor' in output.get("text/html", "") for output in cell_outputs), cell
    assert kernel.evaluate_literal("choice.rank, len(hierarchy.tree.leaves), round(community.size, -3)") == (8, 8, 8000)


def test_tour_finds_similar_members_with_the_same_interest(tour):
    kernel, _ = tour
    assert kernel.evaluate_literal("round(subgraph.shape[0], -3)") == 8000
    answer = kernel.evaluate_literal("subgraph_factors.find_similar(members.head(1)).to_dict('list')")
    nodes = [answer["query"][0], *answer["node"]]
    interests = kernel.evaluate_literal(f"people.set_index('node').loc[{nodes}, 'interest'].tolist()")
    assert interests == [interests[0]] * 11


def test_dashboard_task_names_identify_stages(tour):
    kernel, _ = tour
    task_prefixes = kernel.evaluate_literal(
        "client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.task_prefixes))"
    )
    assert {"shuffle-edges", "vsp-svd", "vsp-varimax", "hitting-times", "density-map"} <= set(task_prefixes)


def test_rerunning_cells_preserves_client_graph_and_results(tour):
    kernel, _ = tour
    state_expression = "client.id, graph.facts.fingerprint, float(previous_factors.Z.sum().compute())"
    expected_state = kernel.evaluate_literal(f"previous_factors = factors\n{state_expression}")
    vsp_and_save_cells = [cell for cell in CODE_CELLS if "distfactor.vsp(" in cell or ".save(" in cell]
    for cell in (CODE_CELLS[0], CODE_CELLS[1], *vsp_and_save_cells):
        assert not any("error" in output for output in kernel.run_cell(cell))
    assert kernel.evaluate_literal(state_expression) == expected_state
    assert kernel.evaluate_literal("factors.summary['factor_sizes'] == previous_factors.summary['factor_sizes']")


@pytest.mark.parametrize("backend", ["cluster", "in-process"])
def test_progress_shows_residual_and_interrupt_stops_computation(tour, backend):
    kernel, _ = tour
    if backend == "in-process":
        kernel.run_cell(CODE_CELLS[-1])
    else:
        worker_addresses = kernel.evaluate_literal("sorted(client.nthreads())")
    outputs = kernel.run_cell(LONG_RUNNING_CELL, interrupt_pattern=r"svd: pass \d+, max residual \d")
    assert [output["error"] for output in outputs if "error" in output] == ["KeyboardInterrupt"]
    assert not [output for output in outputs if "stream" in output]
    assert "Interrupted after" in outputs[-1]["text/html"]
    assert outputs[-1]["text/html"].count("<progress") == 1
    assert ("Dask dashboard" in outputs[-1]["text/html"]) == (backend == "cluster")
    if backend == "cluster":
        wait_until(lambda: kernel.evaluate_literal(SESSION_AND_TASK_COUNT_CELL) == 0, 20)
        assert kernel.evaluate_literal("sorted(client.nthreads())") == worker_addresses
    else:
        stacks_expression = "map(traceback.extract_stack, sys._current_frames().values())"
        stack_filenames = kernel.evaluate_literal(
            f"import sys, traceback; [frame.filename for stack in {stacks_expression} for frame in stack]"
        )
        assert not [file for file in stack_filenames if "distfactor/engine" in file]
    assert kernel.evaluate_literal("distfactor.svd(graph, 2).rank") == 2


def test_interrupt_during_first_status_output_shows_interrupted_status(tour):
    kernel, _ = tour
    outputs = kernel.run_cell(INTERRUPT_AT_FIRST_OUTPUT_CELL + LONG_RUNNING_CELL)
    assert [output["error"] for output in outputs if "error" in output] == ["KeyboardInterrupt"]
    assert "Interrupted after" in outputs[-1]["text/html"]

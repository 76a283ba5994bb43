"""The overall progress of a call: its arithmetic, its log records, and its displays."""

import fcntl
import json
import logging
import os
import struct
import termios
import warnings

import numpy as np
import pytest

import distfactor
from distfactor.runtime import progress
from distfactor.runtime.displays import OverallProgress, TerminalDisplay
from distfactor.runtime.notebook import NotebookStatus
from distfactor.runtime.progress import Progress, enter_stage, iter_stage_parts, track_progress
from distfactor.runtime.stages import Stage, estimate_convergence
from tests.support import generate_planted_edges, invoke_command, wait_until


@pytest.fixture
def get_updates(monkeypatch, caplog):
    """A function that returns the `OverallProgress` of every update so far, with no rate limit."""
    monkeypatch.setattr(progress, "_LOG_LINE_INTERVAL_SECONDS", 0)
    caplog.set_level(logging.INFO, "distfactor")
    return lambda: [record.overall for record in caplog.records if hasattr(record, "overall")]


@pytest.fixture
def edges_path(tmp_path):
    generate_planted_edges(400, 4, 6000).to_parquet(tmp_path / "edges.parquet")
    return tmp_path / "edges.parquet"


def test_fraction_is_weighted_sum_over_nested_stages(get_updates):
    with track_progress("outer", Stage("skipped", 9), Stage("inner", 1), Stage("omitted", 0), Stage("last", 1, ("b",))):
        with track_progress("inner", Stage("first", 1), Stage("second", 3, ("a",))):
            enter_stage("first")
            enter_stage("second")
            Progress("a").update("half", 0.5)
            Progress("a").update("restarted", 0.1)
            Progress("other").update("unrelated", 1)
        with track_progress("unplanned", Stage("only", 1, ("a",))):
            enter_stage("only")
            Progress("a").update("all", 1)
        enter_stage("last")
        for _ in iter_stage_parts(range(2)):
            Progress("b").update("all", 1)
    updates = get_updates()
    expected_fractions = [0, 1 / 8, *[5 / 16] * 5, 1 / 2, 1 / 2, 3 / 4, 3 / 4, 0.99, 1]
    assert [update.fraction for update in updates] == pytest.approx(expected_fractions)
    assert (updates[2].activity, updates[4].activity) == ("inner/second: half", "inner/second (other): unrelated")
    assert {update.stage_names for update in updates} == {("inner", "last")}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [((1e-2, 1e-4), 0.5), ((0, 1e-4), 1), ((5, 1e-4), 0), ((np.nan, 1e-4), 0), ((0.1, 0), 0), ((10, 1, 100), 0.5)],
)
def test_estimate_convergence_counts_digits(arguments, expected):
    assert estimate_convergence(*arguments) == pytest.approx(expected)


METHOD_CALLS = {
    "svd": (lambda path: distfactor.svd(path, 4), ["load", "svd"]),
    "vsp": (lambda path: distfactor.vsp(path, 4), ["load", "components", "svd", "varimax"]),
    "hvsp": (distfactor.hvsp, ["load", "split", "tree", "describe"]),
    "hitting-times": (lambda path: distfactor.hitting_times(path, [0]), ["load", "hitting-times"]),
    "local": (lambda path: distfactor.local_community(path, [0, 4, 8]), ["load", "local"]),
    "sparse-pca": (
        lambda _: distfactor.sparse_pca(np.random.default_rng(0).normal(size=(30, 5)), 2, nonzeros=2),
        ["covariance", "solve", "tables"],
    ),
}


@pytest.mark.parametrize("method", METHOD_CALLS)
def test_method_has_one_increasing_bar_that_advances_within_stages(method, edges_path, get_updates):
    call_method, expected_stages = METHOD_CALLS[method]
    call_method(edges_path)
    updates = [update for update in get_updates() if update.stage_index >= 0]
    fractions = [update.fraction for update in updates]
    assert {update.name for update in updates} == {method}
    assert fractions == sorted(fractions) and fractions[-2] < fractions[-1] == 1
    assert list(dict.fromkeys(update.stage_names[update.stage_index] for update in updates)) == expected_stages
    assert len({update.fraction for update in updates if update.stage_index > 0}) > len(expected_stages)


def test_job_logs_one_fraction_for_all_steps(edges_path, tmp_path, get_updates):
    job_file = tmp_path / "job.toml"
    job_file.write_text(
        'input.path = "edges.parquet"\noutput = { path = "out", report = false }\n'
        'steps.first = { run = "svd", rank = 2 }\nsteps.second = { run = "vsp", rank = 4 }'
    )
    invocation = invoke_command("run", job_file, "--log-format", "json")
    records = [record for record in map(json.loads, invocation.stderr.splitlines()) if "fraction" in record]
    fractions = [record["fraction"] for record in records]
    assert fractions == sorted(fractions) and fractions[-1] == 1
    assert any("second/vsp/varimax" in record["message"] for record in records)
    assert get_updates()[-1].stage_names == ("load", "first", "second")


def test_failed_or_short_call_does_not_report_completion(get_updates, monkeypatch):
    with pytest.raises(ZeroDivisionError), track_progress("failed", Stage("only", 1)):
        enter_stage("only")
        raise ZeroDivisionError
    monkeypatch.setattr(progress, "_LOG_LINE_INTERVAL_SECONDS", 1000)
    with track_progress("short", Stage("only", 1)):
        enter_stage("only")
    assert [(update.name, update.fraction) for update in get_updates()] == [("failed", 0)]


def test_warning_of_tracked_function_names_its_caller():
    with warnings.catch_warnings(record=True, action="always") as records:
        distfactor.vsp(np.kron(np.eye(3), np.ones((3, 3))), 2)
    assert [record.filename for record in records] == [__file__]


def test_terminal_has_one_bar_that_is_redrawn_during_silent_work_and_erased(monkeypatch, get_updates):
    monkeypatch.setattr(progress, "_HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_REDRAW_INTERVAL_SECONDS", 0)
    controller, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 50, 0, 0))
    with os.fdopen(terminal, "w") as stream, os.fdopen(controller, "rb", buffering=0) as screen:
        monkeypatch.setattr(progress.log, "handlers", [TerminalDisplay(stream)])
        with track_progress("vsp", Stage("svd", 1, ("loop",))):
            enter_stage("svd")
            Progress("loop").update("x" * 100, 0.5)
            progress.log.info("A message.")
            wait_until(lambda: len(get_updates()) > 4, 10)
        stream.write("end")
        stream.flush()
        output = ""
        while not output.endswith("end"):
            output += screen.read(65536).decode()
    first_line, last_line = output.split("\r\n")
    assert first_line.split("\r")[-1] == "A message."
    *_, last_bar, eraser, _ = last_line.split("\r")
    assert last_bar.startswith("vsp [##########----------] 50% 0:0") and len(last_bar) == 49
    assert eraser == " " * 49


def test_notebook_status_shows_bar_and_stages_as_text(monkeypatch):
    monkeypatch.setattr(NotebookStatus, "_update_display", lambda _: None)
    status = NotebookStatus()
    overall = OverallProgress("job", 0.425, ("load", "<i>", "report"), 1, "svd: pass 3", 75)
    status.emit(logging.makeLogRecord({"progress": "job", "overall": overall}))
    html = status._repr_mimebundle_()["text/html"]
    assert html.count("<progress") == 1 and 'value="0.425"' in html and "1:15" in html
    assert "✓&nbsp;load › <b>&lt;i&gt;</b> › <span" in html and "svd: pass 3" in html

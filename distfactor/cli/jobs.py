"""`distfactor run`: the command that schedulers such as cron or Kubernetes invoke."""

import datetime
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
from dask.utils import format_bytes

from ..pipeline.attempts import attempt_job, load_job
from ..pipeline.exit_codes import INTERNAL_ERROR_EXIT_CODE, get_exit_code
from ..pipeline.job_check import check_job
from ..pipeline.job_plan import JobPlan
from ..pipeline.logs import JSONLinesFormatter
from ..pipeline.run_job import JobOutcome
from ..runtime.progress import log
from .run_context import build_execution_options, report_progress_and_errors


def build_run_command(name: str) -> click.Command:
    """Build the `run` command."""
    parameters = [
        click.Argument(["job_file"], metavar="JOB.toml", type=click.Path(readable=False)),
        click.Option(
            ["--date"], type=click.DateTime(["%Y-%m-%d"]), help="The value of {date}; by default today in UTC."
        ),
        click.Option(["--check"], is_flag=True, help="Validate the job and its input's schema, without running it."),
        click.Option(
            ["-o", "--output"], metavar="DIR", type=click.Path(readable=False), help="Override the job's output path."
        ),
        click.Option(["--force"], is_flag=True, help="Compute every step, even if nothing has changed."),
        click.Option(
            ["--fresh"],
            is_flag=True,
            help="Disable the edge cache, warm starts and alignment, and assign new community ids.",
        ),
        click.Option(["--ignore-gates"], is_flag=True, help="Publish even if a gate fails."),
        click.Option(
            ["--metrics"],
            metavar="FILE",
            type=click.Path(readable=False),
            help="Write Prometheus metrics to this file after every attempt.",
        ),
        click.Option(["--log-format"], type=click.Choice(["text", "json"]), default="text", show_default=True),
        *build_execution_options(),
    ]
    help_text = "Run a job file, and publish its results as one run that continues the previous one."
    return click.Command(name, params=parameters, callback=_run_job_file, help=help_text)


def _run_job_file(
    job_file: str, date: datetime.datetime | None, check: bool, log_format: str, quiet: bool, **options: Any
) -> None:
    """Run `job_file` for `date` and report the outcome, or only print its plan if `check` is set."""
    formatter = JSONLinesFormatter() if log_format == "json" else None
    with report_progress_and_errors(quiet, formatter), _log_internal_errors():
        if check:
            plan = JobPlan.from_job(load_job(job_file, date, options))
            check_job(plan, options["fresh"])
            click.echo(_format_job_plan(plan))
        else:
            _report_outcome(attempt_job(job_file, date, options), log_format)


def _report_outcome(outcome: JobOutcome, log_format: str) -> None:
    """Print `outcome` on standard output, or log it as an event if `log_format` is "json"."""
    run = outcome.run
    if outcome.is_new:
        event = "published"
        message = f"Published run {run.name} to {run.folder}."
    else:
        event = "unchanged"
        message = f"Nothing has changed since run {run.name}, in {run.folder}."
    if log_format == "json":
        log.info("%s", message, extra={"event": event, "run": run.name, "exit_code": 0})
    else:
        click.echo(message)


def _format_job_plan(plan: JobPlan) -> str:
    """Format the date, input, steps, output, previous run and publication action of `plan`, for `--check`."""
    job = plan.job
    previous_run = plan.history.find_previous_run(job.date)
    if plan.is_satisfied_by(previous_run, plan.history):
        action = "nothing: the input and the options are unchanged"
    else:
        action = "a backfill" if plan.history.is_backfill(job.date) else "a new latest run"
    record = plan.input.record
    input_size = f": {record['files']:,} files, {format_bytes(record['bytes'])}" if record["files"] else ""
    step_labels = [step.name if step.name == step.method else f"{step.name} ({step.method})" for step in job.steps]
    properties = {
        "date": job.date,
        "input": f"{record['path']}{input_size}",
        "steps": ", ".join(step_labels),
        "output": job.output.directory,
        "continues": previous_run.name if previous_run else "nothing",
        "publishes": action,
    }
    return "\n".join(["The job is valid.", *(f"{label:<11}{value}" for label, value in properties.items())])


@contextmanager
def _log_internal_errors() -> Iterator[None]:
    """Log an unexpected exception with its traceback in the selected log format, and exit with code 1."""
    try:
        yield
    except Exception as error:
        exit_code = get_exit_code(error)
        if exit_code != INTERNAL_ERROR_EXIT_CODE:
            raise
        log.exception(
            "Error: distfactor failed unexpectedly. Report this bug with the traceback.", extra={"exit_code": exit_code}
        )
        raise SystemExit(exit_code) from None

"""A Dagster asset with a daily partition for each run of a distfactor job. Set DISTFACTOR_JOB_FILE."""

import os

import dagster

import distfactor


@dagster.asset(
    # With `end_offset`, the newest partition is today, which is the date of the run that reads up to yesterday.
    partitions_def=dagster.DailyPartitionsDefinition(start_date="2024-01-01", end_offset=1),
    retry_policy=dagster.RetryPolicy(max_retries=6, delay=1800),
)
def published_run(context: dagster.AssetExecutionContext) -> dagster.MaterializeResult:
    """The run of the job for the partition's date."""
    try:
        run = distfactor.run_job(os.environ["DISTFACTOR_JOB_FILE"], date=context.partition_key)
    except distfactor.MissingInputError, distfactor.ResourceError:
        raise  # late input and failed infrastructure are retried
    except distfactor.DistfactorError as error:
        raise dagster.Failure(str(error), allow_retries=False) from error
    return dagster.MaterializeResult(metadata={"path": str(run.folder), "edges": run.manifest["graph"]["edges"]})


nightly_job = dagster.define_asset_job("distfactor_nightly", [published_run])
definitions = dagster.Definitions(
    assets=[published_run], schedules=[dagster.build_schedule_from_partitioned_job(nightly_job, hour_of_day=2)]
)

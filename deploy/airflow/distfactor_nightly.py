"""An Airflow DAG that runs a distfactor job every night. Set DISTFACTOR_JOB_FILE on the workers."""

import datetime
import os

from airflow.sdk import dag, task
from airflow.sdk.exceptions import AirflowFailException


@dag(schedule="0 2 * * *", start_date=datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC), max_active_runs=1)
def distfactor_nightly():
    @task(retries=6, retry_delay=datetime.timedelta(minutes=30))
    def publish(logical_date: datetime.datetime | None = None) -> str:
        """Run the job for the date of this DAG run, and return the directory of the published run."""
        import distfactor  # not at the top, because Airflow parses this file repeatedly

        try:
            run = distfactor.run_job(os.environ["DISTFACTOR_JOB_FILE"], date=logical_date)
        except distfactor.MissingInputError, distfactor.ResourceError:
            raise  # late input and failed infrastructure are retried
        except distfactor.DistfactorError as error:
            raise AirflowFailException(str(error)) from error
        return str(run.folder)

    publish()


distfactor_nightly()

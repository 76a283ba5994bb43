"""A local cluster that maintains its worker count."""

import asyncio

from ...runtime.progress import log
from .compat import RestartableLocalCluster

_POLL_SECONDS = 1.0


class SupervisedCluster(RestartableLocalCluster):
    """A `LocalCluster` that replaces every lost worker, including in two cases where the base class does not.

    The base class closes a nanny if no worker of that name is registered `lost-worker-timeout` (15 s) after the worker
    exits: the restart exceeded the timeout, or the restarted worker exited just before the timeout expired.

    A nanny also closes itself if a restart fails, or if its worker shuts down after losing the scheduler's connection.
    """

    def handle_started(self) -> None:
        self._supervisor_task = asyncio.create_task(self._supervise_nannies())

    async def _supervise_nannies(self) -> None:
        """Replace closed nannies every `_POLL_SECONDS` while the cluster is running."""
        while self.is_running:
            try:
                await self.replace_closed_nannies()
            except Exception as error:
                log.warning("A replacement worker failed to start, and will be retried: %s", error)
            await asyncio.sleep(_POLL_SECONDS)

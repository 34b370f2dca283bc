"""The Celery app and task of `dagster-celery`, adapted to tolerate the loss of a worker.

Workers fork from a process that has imported this module, so it must import nothing that starts threads.
"""

import os
import sys
from pathlib import Path
from typing import Any

from celery import Celery, Task, states
from celery.exceptions import Ignore
from filelock import Timeout

from purgeline.orchestration.dagster_internals import ReconstructableJob, create_base_celery_app, register_step_task
from purgeline.orchestration.leases import Lease
from purgeline.resources.connections import get_redis_url


class _LeasedTask(Task):  # type: ignore[misc]
    """A task that holds a lease, through which the executor detects immediately that its worker has died."""

    _run_id: str | None = None

    def __call__(self, storage: str, run_id: str, **arguments: Any) -> None:
        lease = Lease(storage, run_id, self.request.id)
        # Redis redelivers a task that is slow or whose worker was lost. The executor has already handled that case.
        try:
            acquired_lock = lease.lock.acquire(timeout=0)
        except Timeout:
            raise Ignore from None
        with acquired_lock:
            if lease.has_started or not Lease(storage, run_id).is_active:
                raise Ignore
            lease.mark_started()
            if run_id != self._run_id:
                # Dagster caches the last job that it loaded, and purgeline.yaml may have changed since.
                ReconstructableJob.get_repository_definition.cache_clear()
                ReconstructableJob.get_definition.cache_clear()
                self._run_id = run_id
            self.backend.store_result(self.request.id, self.run(**arguments), states.SUCCESS)
            lease.mark_ended()


def create_celery_app(root: Path) -> Celery:
    """Create the Celery app. Redis keys are prefixed with `root`, so a worker never takes another workspace's task."""
    prefix = {"global_keyprefix": f"purgeline:{root}:"}
    app = create_base_celery_app(get_redis_url())
    app.conf.update(
        broker_transport_options=prefix | {"visibility_timeout": 600, "max_retries": 5},
        result_backend_transport_options=prefix,
        broker_connection_max_retries=None,
        # A task stores its result while it holds its lease, and the executor polls for it.
        task_ignore_result=True,
        task_store_errors_even_if_ignored=True,
        result_backend_always_retry=True,
        result_backend_max_retries=10,
        # A worker reserves only the task that it is running, and Redis retains that task until it finishes.
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
    )
    register_step_task(app, _LeasedTask)
    return app


def get_worker_queues(app: Celery, timeout_seconds: float = 2) -> dict[str, set[str]]:
    """Return the queue names of each worker that replies within `timeout_seconds`."""
    replies = app.control.inspect(timeout=timeout_seconds).active_queues() or {}
    return {worker: {queue["name"] for queue in queues} for worker, queues in replies.items()}


if __name__ == "__main__":
    create_celery_app(Path(os.environ["PURGELINE_WORKSPACE"])).worker_main(sys.argv[1:])

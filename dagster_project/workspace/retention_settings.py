"""The `retention:` section of `purgeline.yaml`."""

from datetime import timedelta
from typing import Annotated

from pydantic import Field

from purgeline.warehouse.settings import Duration, Settings


class RetentionSettings(Settings):
    """How long garbage collection retains data that no current table references.

    `grace` runs from a block's last use, because a reader may still have it open. `unfinished` applies to the
    unpublished output of a run, and `history` to old runs, logs and caches.
    """

    grace: Duration = timedelta(hours=1)
    unfinished: Annotated[Duration, Field(ge=timedelta(hours=1))] = timedelta(days=14)
    history: Duration = timedelta(days=90)

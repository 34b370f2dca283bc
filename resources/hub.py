"""The model hub resource, from which backbones are downloaded."""

from pathlib import Path

import dagster as dg

from purgeline.ml.backbones.hub import BackboneHub


class ModelHub(dg.ConfigurableResource):  # type: ignore[type-arg]
    """The Hugging Face hub. Downloads are stored in `cache`, or else in the client's default directory."""

    cache: str | None = None

    def create_client(self, workspace: Path) -> BackboneHub:
        """Return a hub client, resolving `cache` relative to `workspace`."""
        return BackboneHub(workspace, self.cache and str(workspace / self.cache))

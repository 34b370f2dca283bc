"""The compute device resource for backbones and networks."""

import dagster as dg


class DeviceResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """The torch device: `cuda`, `mps` or `cpu`. `auto` selects the first of these that is available."""

    name: str = "auto"

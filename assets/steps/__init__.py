"""One step per asset. Steps connect `warehouse` to `ml`, and do not import Dagster."""

"""The data-dependent dimensions of a path network, which are stored with its weights."""

import numpy as np
from pydantic import BaseModel

from purgeline.ml.arrays import Floats


class BranchLayout(BaseModel, frozen=True):
    """One input branch: its column names, buckets per window (`length`) and bars per bucket (`bucket`)."""

    columns: tuple[str, ...]
    length: int
    bucket: int


class PathNetworkLayout(BaseModel, frozen=True):
    """`symbols` is the number of training symbols. `usual_df` is the base distribution's median degrees of freedom."""

    branches: dict[str, BranchLayout]
    statistics: int
    summaries: bool
    steps: int
    bars_per_day: int
    symbols: int
    usual_df: float

    def to_array(self) -> Floats:
        """Encode the layout's JSON bytes as a float array, so that it can be stored in a model's `state`."""
        return np.frombuffer(self.model_dump_json().encode(), np.uint8).astype(np.float16)

    @classmethod
    def from_array(cls, array: Floats) -> "PathNetworkLayout":
        """Decode an `array` that `to_array` returned."""
        return cls.model_validate_json(array.astype(np.uint8).tobytes())

"""Type aliases for the NumPy arrays that `ml` takes and returns."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

# Timestamps are integer microseconds since the Unix epoch, in UTC.
MICROSECONDS_PER_DAY = 86_400_000_000

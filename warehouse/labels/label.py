"""The `Label` base class, and construction of the label table."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import polars as pl
from pydantic import JsonValue

from purgeline.warehouse.arrays import Floats, Ints, make_text_column, to_time_column, to_value_column
from purgeline.warehouse.bar_series import BarSeries
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.settings import Settings


class Label(Settings):
    """The base class of label kinds. `name` is the `target` value in the tables, by which a model requests it.

    A direction label has `classes`. `signed` means that the sign of a value is the direction of the price move.
    """

    name: str
    kind: ClassVar[str]
    unit: ClassVar[str]
    classes: ClassVar[tuple[int, ...]] = ()
    signed: ClassVar[bool] = False

    @property
    def lookback(self) -> int:
        """The number of bars read up to and including the origin."""
        return 1

    @property
    def filter(self) -> str | None:
        """The condition for a row to be fitted on and scored for accuracy. Rows that fail it have the value 0."""
        return None

    def get_horizons(self, study_horizons: Sequence[int]) -> tuple[int, ...]:
        """Return the horizons, in bars, at which this label is computed for `study_horizons`."""
        return tuple(study_horizons)

    def get_required_horizon(self, study_horizons: Sequence[int]) -> int:
        """Return the horizon at which an origin's outcome must be known for the origin to count as labelled."""
        return max(study_horizons)

    @abstractmethod
    def compute_outcomes(self, bar_series: BarSeries, indices: Ints, horizon: int) -> tuple[Floats, Ints]:
        """Return the label over the `horizon` slots after each of `indices`, and the index of its last bar.

        A value is known at the close of that bar, and must not depend on a later bar's values. It is NaN if a required
        price is missing.
        """

    def get_metadata(self, study_horizons: Sequence[int]) -> dict[str, JsonValue]:
        """Return the kind, unit, horizons, filter, classes and settings as JSON values."""
        metadata: dict[str, JsonValue] = {
            "kind": self.kind,
            "unit": self.unit,
            "horizons": list(self.get_horizons(study_horizons)),
        }
        return {**metadata, "filter": self.filter, "classes": list(self.classes), **self.model_dump(exclude={"name"})}


def compute_label_values(label: Label, bar_series: BarSeries, indices: Ints, horizon: int) -> tuple[Floats, Ints]:
    """Return the outcomes of `label` as they are stored: an unknown value is NaN, and ends with the horizon.

    Raise `DataError` if the label indexes past the end of `bar_series`, or reports an end after `horizon`.
    """
    try:
        with np.errstate(divide="ignore", invalid="ignore"):
            values, end_indices = label.compute_outcomes(bar_series, indices, horizon)
    except IndexError as error:
        raise DataError(f"The label {label.name} reads past its horizon of {horizon} bars: {error}.") from error
    is_unknown = bar_series.calendar.crosses_session_close(indices + bar_series.slots.start, horizon)
    is_unknown = is_unknown | ~np.isfinite(values)
    end_indices = np.where(is_unknown, indices + horizon, end_indices)
    if (end_indices > indices + horizon).any():
        raise DataError(f"The label {label.name} ends after its horizon of {horizon} bars.")
    return np.where(is_unknown, np.nan, values), end_indices


def build_label_table(
    bar_series: BarSeries, labels: Sequence[Label], horizons: Sequence[int], stride: int
) -> pl.DataFrame:
    """Return one row per label, horizon and origin, in that order. An unknown outcome is a row with a null value."""
    indices = bar_series.get_origin_indices(stride)
    label_horizons = [(label, horizon) for label in labels for horizon in label.get_horizons(horizons)]
    values = np.empty((len(label_horizons), len(indices)))
    end_indices = np.empty((len(label_horizons), len(indices)), np.int64)
    for pair_index, (label, horizon) in enumerate(label_horizons):
        values[pair_index], end_indices[pair_index] = compute_label_values(label, bar_series, indices, horizon)
    pair_indices = np.arange(len(label_horizons)).repeat(len(indices))
    return pl.DataFrame(
        {
            "symbol": make_text_column(bar_series.symbol, len(pair_indices)),
            "origin": to_time_column(np.tile(bar_series.get_close_times(indices), len(label_horizons))),
            "target": pl.Series([label.name for label, _ in label_horizons]).gather(pair_indices),
            "horizon": np.array([horizon for _, horizon in label_horizons], np.int32)[pair_indices],
            "ends_at": to_time_column(bar_series.get_close_times(end_indices.ravel())),
            "value": to_value_column(values.ravel()),
        }
    )


def compute_gap_free_mask(bar_series: BarSeries, indices: Ints, horizon: int) -> Floats:
    """Return 1 where all `horizon` bars after an index have a return, and NaN elsewhere."""
    missing_counts = np.cumsum(np.isnan(bar_series.returns))
    return np.where(missing_counts[indices + horizon] == missing_counts[indices], 1.0, np.nan)


def compute_trailing_volatility(bar_series: BarSeries, indices: Ints, window: int) -> Floats:
    """Return the root mean square return of the `window` bars up to each of `indices`.

    The result is NaN if fewer than half of the returns are present, or if all are zero.
    """
    cumulative_squares = np.cumsum(np.nan_to_num(bar_series.returns) ** 2)
    cumulative_counts = np.cumsum(~np.isnan(bar_series.returns))
    total = cumulative_squares[indices] - cumulative_squares[indices - window]
    count = cumulative_counts[indices] - cumulative_counts[indices - window]
    return np.where((2 * count >= window) & (total > 0), np.sqrt(total / count), np.nan)

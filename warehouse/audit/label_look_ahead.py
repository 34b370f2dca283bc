"""The look-ahead audit of labels: a stored value must not depend on the bars after its `ends_at`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import Floats, to_epoch_microseconds
from purgeline.warehouse.audit.perturbations import generate_random_bars
from purgeline.warehouse.bar_series import BarSeries
from purgeline.warehouse.labels.checks import sample_label_rows
from purgeline.warehouse.labels.label import Label, compute_label_values
from purgeline.warehouse.timestamps import format_timestamp

# A probe keeps the series' first slot, so cumulative sums are unchanged, and only vectorised rounding may differ.
_RELATIVE_TOLERANCE = 1e-9
_ABSOLUTE_TOLERANCE = 1e-12


def find_label_look_ahead(label: Label, rows: pl.DataFrame, bar_series: BarSeries, seed: int) -> str | None:
    """Describe the first sampled row whose value or end depends on the bars after its `ends_at`, or return None.

    `rows` are the stored rows of `label` that were computed from `bar_series`. The sample is drawn with `seed`, and
    includes null labels.
    """
    rng = np.random.default_rng(seed)
    sample = sample_label_rows(rows, seed)
    origin_indices, end_indices = (
        bar_series.calendar.get_slots(to_epoch_microseconds(sample[name]) - 1) - bar_series.slots.start
        for name in ("origin", "ends_at")
    )
    for row, origin_index, end_index in zip(sample.to_dicts(), origin_indices, end_indices, strict=True):
        stored_value = np.nan if row["value"] is None else row["value"]
        for perturbed, may_be_null in _iter_perturbed_series(bar_series, origin_index, end_index, row["horizon"], rng):
            (value,), (new_end_index,) = compute_label_values(
                label, perturbed, np.array([origin_index]), row["horizon"]
            )
            is_same_value = np.isclose(value, stored_value, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE, equal_nan=True)
            if (is_same_value and new_end_index == end_index) or (may_be_null and np.isnan(value)):
                continue
            return (
                f"The label {label.name} reads past its `ends_at`: its value for {bar_series.symbol} at origin "
                f"{format_timestamp(row['origin'])}, horizon {row['horizon']}, changes when the bars after "
                f"{format_timestamp(row['ends_at'])} are removed or perturbed."
            )
    return None


def _iter_perturbed_series(
    bar_series: BarSeries, origin_index: int, end_index: int, horizon: int, rng: np.random.Generator
) -> Iterator[tuple[BarSeries, bool]]:
    """Yield copies of `bar_series` that differ after `end_index`, each with whether the label may become null in it.

    A label that ends early, such as a triple barrier, may require every bar of its horizon to be present, so that
    whether it is null does not depend on the outcome. It may therefore become null, but take no other value, when
    bars within its horizon are removed.
    """
    origin_bar = {name: float(np.nan_to_num(values[origin_index])) for name, values in bar_series.columns.items()}
    random_bars = generate_random_bars(origin_bar, len(bar_series) - end_index - 1, rng)
    yield _replace_later_bars(bar_series, end_index, random_bars), False
    yield _replace_later_bars(bar_series, origin_index + horizon, {}), False
    if end_index < origin_index + horizon:
        yield _replace_later_bars(bar_series, end_index, {}), True


def _replace_later_bars(bar_series: BarSeries, last_index: int, later_bars: Mapping[str, Floats]) -> BarSeries:
    """Return `bar_series` with `later_bars` after `last_index`. A column that `later_bars` lacks is NaN there."""
    columns = {name: values.copy() for name, values in bar_series.columns.items()}
    for name, values in columns.items():
        values[last_index + 1 :] = later_bars.get(name, np.nan)
    return replace(bar_series, columns=columns)

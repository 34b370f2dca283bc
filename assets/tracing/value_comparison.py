"""Comparison of stored values with their recomputed values."""

import math
from collections.abc import Iterator

import polars as pl

from purgeline.assets.tracing.trace_results import ValueComparison

# Features are float32, and a windowed sum rounds differently when its block starts at another slot.
VERIFICATION_TOLERANCE = 1e-4
# The scale of a value that has no reference scale, so that rounding error near zero is not a mismatch.
_DEFAULT_SCALE = 1e-5


def compare_float_columns(stored: pl.DataFrame, recomputed: pl.DataFrame, *keys: str) -> Iterator[ValueComparison]:
    """Yield a comparison for each float in `stored`, matching its rows to those of `recomputed` on `keys`.

    A row or column that is missing from `recomputed` is a mismatch.
    """
    names = [name for name, dtype in stored.schema.items() if dtype.is_float()]
    recomputed_by_key = {tuple(row[key] for key in keys): row for row in recomputed.iter_rows(named=True)}
    for row in stored.iter_rows(named=True):
        recomputed_row = recomputed_by_key.get(tuple(row[key] for key in keys), {})
        row_label = _format_row_key(row, keys)
        # The tolerance of a median or mean near zero is relative to the spread of its forecast.
        spread = max((abs(row[name] or 0) for name in names if keys and name.startswith(("q", "scale"))), default=0)
        for name in names:
            stored_value = row[name]
            recomputed_value = recomputed_row.get(name)
            scale = 1 if keys and name.startswith("loading_") else spread or _DEFAULT_SCALE
            if stored_value is not None and recomputed_value is not None:
                agrees = math.isclose(
                    stored_value,
                    recomputed_value,
                    rel_tol=VERIFICATION_TOLERANCE,
                    abs_tol=VERIFICATION_TOLERANCE * scale,
                )
            elif stored_value is recomputed_value and keys and name != "value":
                # The column is null on both sides because it belongs to another model.
                continue
            else:
                agrees = stored_value is recomputed_value and name in recomputed_row
            yield ValueComparison(
                name=f"{row_label} {name}".strip(), stored=stored_value, recomputed=recomputed_value, agrees=agrees
            )


def _format_row_key(row: dict[str, object], keys: tuple[str, ...]) -> str:
    return " ".join(str(row[key]) if key == "target" else f"{key} {row[key]}" for key in keys)

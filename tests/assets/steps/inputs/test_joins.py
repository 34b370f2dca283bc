from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from helpers.builders import START
from purgeline.assets.steps.inputs.joins import ORIGIN_KEYS, align_to_origins, fill_aligned
from purgeline.warehouse.errors import DataError

TABLE = pl.DataFrame(
    [
        (symbol, START + timedelta(days=day), None if day == 3 else 1.0 * day + ord(symbol))
        for symbol in "BAC"
        for day in (-30_000, *range(20))
    ],
    schema=[*ORIGIN_KEYS, "value"],
    orient="row",
)
ORIGINS = TABLE.select(ORIGIN_KEYS).sample(40, shuffle=True, seed=0)
EXPECTED = ORIGINS.join(TABLE, on=ORIGIN_KEYS, maintain_order="left").drop(ORIGIN_KEYS)


def test_aligned_rows_follow_origin_order():
    assert align_to_origins(ORIGINS, TABLE.lazy()).equals(EXPECTED)
    assert align_to_origins(ORIGINS.clear(), TABLE.lazy()).shape == (0, 1)


def test_filling_from_batches_matches_full_join():
    values = np.empty((ORIGINS.height, 1))
    fill_aligned(values, ORIGINS, map(pl.LazyFrame, [TABLE.clear(), *TABLE.iter_slices(8)]), pl.LazyFrame.collect)
    np.testing.assert_array_equal(values, EXPECTED.to_numpy())


@pytest.mark.parametrize("table", [TABLE[1:], pl.concat([TABLE, TABLE[:1]]), pl.concat([TABLE[1:], TABLE[-1:]])])
def test_missing_or_duplicate_row_raises_even_if_row_count_matches(table):
    with pytest.raises(DataError, match="are not aligned"):
        align_to_origins(TABLE.select(ORIGIN_KEYS), table.lazy())

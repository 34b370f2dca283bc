import polars as pl
import pytest

from purgeline.warehouse.store.hashing import compute_digest, compute_frame_digest, compute_sha256

FRAME = pl.DataFrame({"symbol": ["A", "A", "B"], "value": [1.0, None, 3.0]})


def test_frame_digest_ignores_chunking_and_slicing():
    padded = pl.concat([FRAME[2:], FRAME[:1], FRAME[1:]], rechunk=False)
    assert compute_frame_digest(padded[1:]) == compute_frame_digest(FRAME)


@pytest.mark.parametrize(
    "changed_frame",
    [
        FRAME.with_columns(value=pl.Series([None, 1.0, 3.0])),
        FRAME.with_columns(value=pl.Series([1.0, float("nan"), 3.0])),
        FRAME.with_columns(symbol=pl.Series(["A", "B", "B"])),
        FRAME.with_columns(pl.col("value").cast(pl.Float32)),
        FRAME.rename({"value": "other"}),
    ],
)
def test_frame_digest_changes_with_value_dtype_or_column_name(changed_frame):
    assert compute_frame_digest(changed_frame) != compute_frame_digest(FRAME)


def test_digest_ignores_mapping_key_order():
    assert compute_digest({"a": 1, "b": 2}) == compute_digest({"b": 2, "a": 1}) != compute_digest({"a": 2, "b": 1})


def test_sha256_matches_standard_test_vector(tmp_path):
    (tmp_path / "file").write_bytes(b"abc")
    assert compute_sha256(tmp_path / "file") == "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"

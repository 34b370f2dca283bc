import polars as pl

from purgeline.assets.tracing.value_comparison import compare_float_columns


def compute_agreement(stored, recomputed, *keys):
    frames = (pl.DataFrame(rows, schema_overrides={"a": pl.Float64}) for rows in (stored, recomputed))
    return {check.name: check.agrees for check in compare_float_columns(*frames, *keys)}


def test_rounding_error_agrees_and_larger_differences_do_not():
    stored = {"step": [1], "mu": [1e-9], "scale": [1e-7], "df": [float("inf")]}
    assert all(compute_agreement(stored, stored | {"mu": [1.001e-9]}, "step").values())
    assert compute_agreement(stored, stored | {"scale": [1.001e-7]}, "step") == {
        "step 1 mu": True,
        "step 1 scale": False,
        "step 1 df": True,
    }
    assert not any(compute_agreement(stored, stored | {"step": [2]}, "step").values())


def test_a_null_agrees_only_with_a_null():
    assert compute_agreement({"a": [None]}, {"a": [None]}) == {"a": True}
    assert (
        compute_agreement({"a": [None]}, {"a": [0.0]}) == compute_agreement({"a": [0.0]}, {"a": [None]}) == {"a": False}
    )
    assert compute_agreement({"a": [None]}, {"b": [1.0]}) == {"a": False}

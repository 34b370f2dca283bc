import shutil

import numpy as np
import pytest

from helpers.daily_prices import NEW_YEAR_INDEX, compute_returns, load_daily_rows, make_daily_rows, scale_rows
from helpers.vendor_files import get_check_warnings


def test_falls_with_a_surge_in_turnover_or_range_are_returns(tmp_path):
    rows = make_daily_rows()
    for index, ratio, evidence in (
        (10, 1.5, {"low": 0.8}),
        (NEW_YEAR_INDEX, 2, {"volume": 12, "low": 0.92}),
        (30, 10, {"volume": 120}),
    ):
        rows = scale_rows(scale_rows(rows, index, prices=1 / ratio), index, index + 1, **evidence)
    workspace, series = load_daily_rows(tmp_path, rows)
    np.testing.assert_allclose(series.returns, compute_returns(rows))
    assert "splits" not in get_check_warnings(workspace)


def test_undeclared_splits_are_suspect_until_the_drafted_actions_are_declared(tmp_path):
    rows = make_daily_rows()
    for index, ratio in ((10, 1.25), (NEW_YEAR_INDEX, 4), (30, 0.1)):
        rows = scale_rows(rows, index, prices=1 / ratio, volume=ratio)
    _, series = load_daily_rows(tmp_path, rows)
    assert np.flatnonzero(np.isnan(series.returns)).tolist() == [0, 10, NEW_YEAR_INDEX, 30]
    draft_path = tmp_path / ".purgeline/actions/d.csv"
    assert draft_path.read_text().split()[1:] == ["A,2023-12-15,5:4,", "A,2024-01-02,4:1,", "A,2024-01-17,1:10,"]

    shutil.copy(draft_path, tmp_path / "actions.csv")
    _, series = load_daily_rows(tmp_path, rows, actions="actions.csv")
    assert series.returns == pytest.approx(compute_returns(make_daily_rows()), nan_ok=True)
    assert not draft_path.exists()

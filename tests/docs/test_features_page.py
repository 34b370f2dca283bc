import runpy
from pathlib import Path

import pytest

from purgeline.warehouse.calendars.calendar import ContinuousCalendar
from purgeline.warehouse.features.registry import FEATURE_SETS
from purgeline.warehouse.timestamps import DAY, HOUR, MINUTE

DOCS = Path(__file__).parents[2] / "docs"


def list_builtin_features(interval):
    return [feature for build_set in FEATURE_SETS.values() for feature in build_set(ContinuousCalendar(interval))]


def test_features_page_matches_generator_output_and_lists_every_feature():
    page_text = (DOCS / "features.md").read_text(encoding="utf-8")
    assert page_text == runpy.run_path(DOCS / "write_features.py")["render_page"](), (
        "Run `python docs/write_features.py`."
    )
    assert [feature.name for feature in list_builtin_features(MINUTE) if f"| `{feature.name}` |" not in page_text] == []


@pytest.mark.parametrize("interval", [MINUTE, 15 * MINUTE, HOUR, DAY])
def test_feature_name_has_same_definition_in_every_set(interval):
    definitions = {
        (feature.name, feature.definition, feature.unit, feature.lookback)
        for feature in list_builtin_features(interval)
    }
    assert len(definitions) == len({name for name, *_ in definitions})

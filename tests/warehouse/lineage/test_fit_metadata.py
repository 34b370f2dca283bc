import json
from dataclasses import fields

import pytest

from purgeline.ml.models.contract import Needs, Task
from purgeline.warehouse.lineage.fit_metadata import FitMetadata, NeedsMetadata, TaskMetadata

TASK = {"target": "return", "kind": "return", "horizons": [1], "levels": [0.5]}
TASK |= {"bars_per_day": 96, "seed": 0, "device": "auto"}


@pytest.mark.parametrize(("record_type", "source_type"), [(TaskMetadata, Task), (NeedsMetadata, Needs)])
def test_the_stored_form_has_every_field_of_its_source_in_order(record_type, source_type):
    assert list(record_type.model_fields) == [field.name for field in fields(source_type)]


@pytest.mark.parametrize(
    "optional_keys", [{}, {"memory_budget": None}, {"memory_budget": 1000, "parents": {"base": {"fit_stride": 1}}}]
)
def test_reading_and_writing_preserves_the_keys_and_their_order(tmp_path, optional_keys):
    settings = {"name": "ridge", "type": "Ridge", "params": {"alpha": 1.0}, "task": TASK, "features": ["x"]}
    settings |= {"fit_stride": 1, **optional_keys, "family": {}, "universe": ["A"]}
    expected = json.dumps(settings, indent=2)
    (tmp_path / "settings.json").write_text(expected)
    (output_directory := tmp_path / "copy").mkdir()
    FitMetadata.read(tmp_path).write(output_directory)
    assert (output_directory / "settings.json").read_text() == expected

"""The typed records parse what release 0.2.1 stored, and write it back with the same keys and values."""

import tarfile
from pathlib import Path

import pytest

from purgeline.assets.steps.evaluation import step_records as evaluation
from purgeline.assets.steps.inputs import step_records as inputs
from purgeline.assets.steps.reporting import step_records as reporting
from purgeline.assets.steps.serving import step_records as serving
from purgeline.assets.steps.training import step_records as training
from purgeline.warehouse.ingest import step_records as dataset
from purgeline.warehouse.lineage import step_records as lineage
from purgeline.warehouse.splits import step_records as splits
from purgeline.warehouse.store.hashing import compute_digest
from purgeline.warehouse.store.records import Manifest

ARCHIVE = Path(__file__).parents[2] / "references" / "workspace-0.2.1.tar.xz"
ORIGIN_ARGUMENTS = [inputs.OriginArguments, lineage.TableMetadataArguments, lineage.PinnedArguments]
# By asset name: the records of a block's arguments, of a block's notes, and of the manifest's notes.
RECORD_TYPES = {
    "files": ([dataset.FileArguments], [dataset.FileNotes], [dataset.FilesManifestNotes]),
    "bars": ([dataset.BarsArguments], [dataset.BarsNotes], [dataset.BarsManifestNotes]),
    "features": (ORIGIN_ARGUMENTS, [], [inputs.ColumnsManifestNotes]),
    "labels": (ORIGIN_ARGUMENTS, [inputs.LabelsNotes], [inputs.LabelsManifestNotes]),
    "splits": ([splits.SplitsArguments], [], [splits.SplitsManifestNotes]),
    "models": ([training.FitArguments], [training.FitNotes], []),
    "predictions": ([training.PredictionsArguments], [training.PredictionsNotes], [training.PredictionsManifestNotes]),
    "metrics": ([evaluation.ScoringArguments], [], [splits.CaveatNotes]),
    "holdout": ([evaluation.HoldoutArguments], [], [evaluation.HoldoutManifestNotes]),
    "significance": ([evaluation.SignificanceArguments], [], [splits.CaveatNotes]),
    "backtests": ([evaluation.BacktestArguments], [], [splits.CaveatNotes]),
    "forecasts": ([], [serving.ForecastsNotes], []),
    "monitoring": ([], [serving.MonitoringNotes], []),
    "report": ([reporting.ReportArguments], [], []),
    "refits": ([serving.RefitArguments], [], []),
    "promotions": ([serving.PromotionsArguments], [], [serving.PromotionsManifestNotes]),
}


@pytest.fixture(scope="module")
def manifests():
    with tarfile.open(ARCHIVE) as archive:
        members = (member for member in archive if member.isfile() and ".purgeline/manifests/" in member.name)
        return [Manifest.model_validate_json(archive.extractfile(member).read()) for member in members]


def drop_added_keys(written, stored):
    """Return `written` without the keys, at any depth, that were added after `stored` was written."""
    if isinstance(written, dict) and isinstance(stored, dict):
        return {key: drop_added_keys(value, stored[key]) for key, value in written.items() if key in stored}
    if isinstance(written, list) and isinstance(stored, list):
        return [drop_added_keys(*pair) for pair in zip(written, stored, strict=True)]
    return written


def assert_round_trips(stored, record_types):
    written = {}
    for record_type in record_types:
        written |= record_type.model_validate(stored).to_dict()
    written = drop_added_keys(written, stored)
    assert written == stored
    # Equality does not distinguish 1 from 1.0, but a content digest does.
    assert compute_digest(written) == compute_digest(stored)


@pytest.mark.parametrize("asset_name", RECORD_TYPES)
def test_stored_arguments_and_notes_round_trip(manifests, asset_name):
    arguments_types, notes_types, manifest_notes_types = RECORD_TYPES[asset_name]
    matching = [manifest for manifest in manifests if manifest.key.split("/")[1] == asset_name]
    assert any(manifest.blocks for manifest in matching)
    for manifest in matching:
        assert_round_trips(manifest.notes, manifest_notes_types)
        for block in manifest.blocks:
            assert_round_trips(block.arguments, arguments_types)
            # `jumps` fed only a check of the bars, which runs on rebuilt blocks.
            assert_round_trips({key: value for key, value in block.notes.items() if key != "jumps"}, notes_types)


def test_fit_notes_are_written_under_aliases_and_omit_a_missing_pretraining_date():
    assert training.FitNotes(all_null_features=["a"], pretrained_until=None).to_dict() == {"valueless": ["a"]}
    notes = training.FitNotes(all_null_features=[], pretrained_until="2024-01-31")
    assert notes.to_dict() == {"valueless": [], "pretrained until": "2024-01-31"}

"""Stored identities never change. The legacy digests were computed by release 0.2.1 itself."""

from types import SimpleNamespace

import pytest
from pydantic import create_model

from helpers.builders import configure_workspace
from purgeline.assets.steps.training import identity_migration
from purgeline.assets.steps.training.model_identity import (
    compute_comparison_id,
    compute_configuration_id,
    compute_signature,
    compute_trial_id,
)
from purgeline.ml.models.registry import MODELS
from purgeline.warehouse.splits.split_plan import Fold
from purgeline.warehouse.store.hashing import compute_digest
from purgeline.workspace.graph import WorkspaceGraph

FOLD = Fold.model_validate(
    {"number": 0, "periods": [{"role": "fit", "start": "2024-01-01T00:00:00Z", "end": "2024-03-01T00:00:00Z"}]}
)
SPLIT_PLAN = SimpleNamespace(universe=("A", "B"), folds=(FOLD,))
FITS = SimpleNamespace(blocks=[SimpleNamespace(arguments={"rows": "abc", "revisions": {}})])
# Between them: tokens, sequences, parents, and a label with settings.
MODELS_BY_RECIPE = {
    "quantile-lab": ["vol-table", "lightgbm", "location-scale-tokens", "best"],
    "hourly-direction": ["logistic", "ft-transformer-cqr"],
    "intraday-paths": ["garch", "ridge", "chronos", "mrpt-copula"],
}
LEGACY_DIGESTS = {
    "quantile-lab": "c58ed501b7dc87921499088d61702e5f",
    "hourly-direction": "1492e6586d5e437d8c4f5997a43f88ad",
    "intraday-paths": "1cfa0d1beeb8ba978e3123b072a98b6e",
}
CURRENT_DIGESTS = {
    "quantile-lab": "0948c4f787278cdaf86180754e67b93a",
    "hourly-direction": "13c37a243d120933d1b0c09bb94b6577",
    "intraday-paths": "c399be1aa32d1aa822469a1931a5b020",
}


def list_fits(root, recipe, models, **settings):
    study = {"recipe": recipe, "dataset": "sim", "models": models} | settings
    configure_workspace(root, datasets={"sim": {"files": "*.csv", "interval": "1m"}}, studies={"lab": study})
    fits = WorkspaceGraph(root).get_study_steps("lab").predictions.fits
    return [fits[model if isinstance(model, str) else model["name"]] for model in models]


def compute_identities(fit):
    return compute_configuration_id(fit.study, fit.model, FITS, ()), compute_signature(
        fit.tables, fit.model, SPLIT_PLAN, ()
    )


def compute_legacy_identities(fit):
    return (
        identity_migration.compute_legacy_configuration_id(fit.study, fit.model, [("abc", {})]),
        identity_migration.compute_legacy_signature(fit.study, fit.model, SPLIT_PLAN),
    )


@pytest.mark.parametrize("recipe", MODELS_BY_RECIPE)
def test_identities_are_those_that_were_released(tmp_path, recipe):
    fits = list_fits(tmp_path, recipe, MODELS_BY_RECIPE[recipe])
    assert compute_digest(*map(compute_legacy_identities, fits)) == LEGACY_DIGESTS[recipe]
    assert compute_digest(*map(compute_identities, fits)) == CURRENT_DIGESTS[recipe]


def test_a_new_param_changes_identities_only_when_it_is_set(tmp_path, monkeypatch):
    def compute_all(**params):
        (fit,) = list_fits(tmp_path, "quantile-lab", [{"name": "vol-table", "params": params}])
        return *compute_identities(fit), *compute_legacy_identities(fit)

    before, model_class = compute_all(), MODELS["regime-table"]
    extended = create_model("Extended", __base__=model_class.params_type, smoothing=(float, 0.0))
    monkeypatch.setattr(model_class, "params_type", extended)
    assert compute_all() == before
    assert not set(compute_all(smoothing=0.5)) & set(before)


@pytest.mark.parametrize("attribute", ["behavior_version", "weights_format"])
def test_a_raised_version_changes_the_signature_of_a_child_even_in_a_migrated_workspace(
    tmp_path, monkeypatch, attribute
):
    (fit,) = list_fits(tmp_path, "intraday-paths", ["ridge"])
    legacy_signature = compute_legacy_identities(fit)[1]
    assert compute_signature(fit.tables, fit.model, SPLIT_PLAN, {legacy_signature}) == legacy_signature
    monkeypatch.setattr(MODELS["seasonal-har"], attribute, 99)
    assert compute_signature(fit.tables, fit.model, SPLIT_PLAN, {legacy_signature}) != legacy_signature


def test_per_symbol_constants_are_a_new_version_only_with_several_symbols_and_no_trial_as_a_benchmark(tmp_path):
    models = ["marginal", *({"name": name, "type": "marginal"} for name in ("benchmark", "chosen"))]
    baseline, benchmark, chosen = list_fits(tmp_path, "quantile-lab", models, rivals=["benchmark"])
    tables = baseline.tables
    for universe in (("A",), ("A", "B")):
        is_unchanged = len(universe) == 1
        split_plan = SimpleNamespace(universe=universe, folds=(FOLD,))
        legacy = identity_migration.compute_legacy_signature(tables.study, benchmark.model, split_plan)
        assert (compute_signature(tables, benchmark.model, split_plan, {legacy}) == legacy) == is_unchanged
        assert (compute_comparison_id(tables, baseline.model, "key", len(universe)) == "key") == is_unchanged
        trial_ids = [compute_trial_id(tables, fit.model, "id", len(universe)) for fit in (baseline, benchmark, chosen)]
        assert [trial_id == "id" for trial_id in trial_ids] == [True, True, is_unchanged]


def test_listing_a_benchmark_does_not_change_the_comparison_key(tmp_path, monkeypatch):
    monkeypatch.setattr(MODELS["regime-table"], "behavior_version", 2)
    baselines = [list_fits(tmp_path, "quantile-lab", models)[0] for models in (["marginal"], ["marginal", "vol-table"])]
    assert len({compute_comparison_id(fit.tables, fit.model, "key", 2) for fit in baselines}) == 1

"""Tests of models that read the forecasts of parent models."""

import numpy as np
import pytest

from helpers.builders import build_assets, create_plugin_workspace
from purgeline.assets.steps.inputs.splits import read_split_plan
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.splits.split_plan import TRAINING_ROLES
from purgeline.workspace.graph import WorkspaceGraph

CHILD_MODEL_SOURCE = """
class ChildParams(purgeline.Params):
    parent: str

@purgeline.model("wider")
class Wider(purgeline.ArrayModel):
    params_type = ChildParams
    def needs(self): return purgeline.Needs(learns=False, parents=(self.params.parent,))
    def fit(self, fit, stop):
        assert not (fit.parents or fit.inputs.for_parents or fit.inputs.names)
        self.state = {"rows": np.array([len(fit.inputs.parents[self.params.parent].quantiles)])}
    def predict(self, inputs): return purgeline.Forecast(quantiles=2 * inputs.parents[self.params.parent].quantiles)
"""


def make_child_entry(name, parent, **entry):
    return {"name": name, "type": "wider", "params": {"parent": parent}} | entry


def test_parent_resolves_from_recipe_and_refit_matches_stored_fit(tmp_path):
    models = [make_child_entry("grandchild", "child"), make_child_entry("child", "vol-table", fit_stride=4)]
    workspace = create_plugin_workspace(tmp_path, CHILD_MODEL_SOURCE, models=models, regimes=[])
    build_assets(workspace, "lab/predictions")
    rows = workspace.table("lab.predictions")
    assert rows["model"].unique(maintain_order=True).to_list() == ["marginal", "vol-table", "child", "grandchild"]
    assert (rows.filter(model="grandchild")["q95"] == 4 * rows.filter(model="vol-table")["q95"]).all()
    assert workspace.table("lab.fits").filter(model="vol-table").height == 3

    graph = WorkspaceGraph(tmp_path)
    context = graph.context
    fit = graph.get_study_steps("lab").predictions.fits["grandchild"]
    manifests = {parent: context.get_current_manifest(parent) for parent in fit.parents}
    split_plan = read_split_plan(manifests[fit.tables.splits])
    (block,) = context.get_current_manifest(fit).blocks
    loader = fit.make_data_loader(context, manifests, split_plan.universe, split_plan.folds[0])
    training = loader.load_training_examples(loader.load_origins(0, TRAINING_ROLES), fit.model)
    (refit_directory := tmp_path / "refit").mkdir()
    fit.fit_model(context, *training).save(refit_directory)
    stored = fit.load_model(context, block)
    refitted = fit.load_model_from(context, refit_directory)
    assert block.arguments["rows"] == fit.digest_examples(*training)
    assert np.array_equal(stored.predict(training[1].inputs).quantiles, refitted.predict(training[1].inputs).quantiles)
    assert stored.parents["child"].child.state["rows"] == refitted.parents["child"].child.state["rows"]
    assert refitted.parents["child"].child.state["rows"] < refitted.child.state["rows"] / 3


def test_changed_parent_refits_only_itself_and_its_child(tmp_path):
    table = {"name": "table", "type": "vol-table"}
    build_assets(
        create_plugin_workspace(
            tmp_path, CHILD_MODEL_SOURCE, models=[table, make_child_entry("child", "table")], regimes=[]
        ),
        "lab/predictions",
    )
    changed = [table | {"params": {"buckets": 3}}, make_child_entry("child", "table")]
    built = build_assets(
        create_plugin_workspace(tmp_path, CHILD_MODEL_SOURCE, models=changed, regimes=[]), "lab/predictions"
    )
    assert list(built) == ["lab/models/table", "lab/models/child", "lab/predictions"]


@pytest.mark.parametrize(
    ("models", "message"),
    [
        (
            [make_child_entry("a", "vol-tabel")],
            "models.a needs a parent: 'vol-tabel' is unknown. Did you mean 'vol-table'",
        ),
        (
            [make_child_entry("a", "b"), make_child_entry("b", "a")],
            "a needs b needs a. A model cannot descend from itself",
        ),
    ],
)
def test_unknown_or_circular_parents_raise(tmp_path, models, message):
    with pytest.raises(DataError, match=message):
        build_assets(create_plugin_workspace(tmp_path, CHILD_MODEL_SOURCE, models=models))

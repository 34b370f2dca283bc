"""The identities by which the ledger and the serving records know a model.

They are stored permanently, so they never depend on Purgeline's source text or on a class's name. A built-in model
counts by its `type_id` and `behavior_version`, a built-in feature by its name and `behavior_version`, and a plugin by
the digest of its file. Settings count only where they differ from their defaults, so a new setting changes no identity.
A model's version can depend on the task and the symbol count, so that it rises only where the output changes.
"""

from collections.abc import Collection, Sequence

from pydantic import JsonValue

from purgeline.assets.model_io.data_loader import ModelInputSteps
from purgeline.assets.steps.training import identity_migration
from purgeline.assets.steps.training.step_records import TrainingDataArguments
from purgeline.assets.study.resolved_study import Study, StudyModel
from purgeline.ml.models.registry import MODELS
from purgeline.warehouse.labels.label import Label
from purgeline.warehouse.splits.split_plan import SplitPlan
from purgeline.warehouse.store.code_version import get_plugin_version
from purgeline.warehouse.store.hashing import compute_digest
from purgeline.warehouse.store.records import Manifest


def compute_configuration_id(study: Study, model: StudyModel, fits: Manifest, recorded_ids: Collection[str]) -> str:
    """Return the id of what the user chose: the model's type, settings, plugins and training rows, but not its name.

    A holdout is opened for this id. An id of release 0.2.1 is kept if it is among the ledger's `recorded_ids`.
    """
    fit_arguments = map(TrainingDataArguments.from_plan, fits.blocks)
    training_data = [(arguments.training_digest, arguments.revisions) for arguments in fit_arguments]
    legacy_id = identity_migration.compute_legacy_configuration_id(study, model, training_data)
    if legacy_id and legacy_id in recorded_ids:
        return legacy_id
    return compute_digest(_describe_model(study, model), _describe_label(study.target), training_data)


def compute_trial_id(tables: ModelInputSteps, model: StudyModel, configuration_id: str, symbol_count: int) -> str:
    """Return the id that counts as one configuration tried.

    A new behavior version is a new trial, except of the study's baseline and benchmarks, which the user did not choose.
    """
    if model.name in tables.study.baselines:
        return configuration_id
    return _add_versions(configuration_id, _list_behavior_versions(tables, model, symbol_count))


def compute_signature(
    tables: ModelInputSteps, model: StudyModel, geometry: SplitPlan, recorded: Collection[str]
) -> str:
    """Return a digest of all that gives a fit's weights their meaning. Features of other models do not count.

    A signature of release 0.2.1 is kept if it is among those `recorded` in the study's versions.
    """
    study = tables.study
    signature = identity_migration.compute_legacy_signature(study, model, geometry)
    if not signature or signature not in recorded:
        settings = study.settings
        bars = study.calendar.interval, study.dataset.calendar_name, study.stride, settings.leader
        reads_tokens = any(member.needs.tokens for member in model.family)
        backbone = (settings.backbone, settings.backbone_variates) if reads_tokens else None
        target = _describe_label(study.labels[model.task.target])
        description = _describe_model(study, model)
        signature = compute_digest(model.name, description, backbone, bars, target, geometry.universe, geometry.folds)
    formats = [(f"weights of {member.type.type_id}", member.type.weights_format) for member in model.family]
    return _add_versions(signature, [*_list_behavior_versions(tables, model, len(geometry.universe)), *formats])


def compute_comparison_id(
    tables: ModelInputSteps, baseline: StudyModel, settings_digest: str, symbol_count: int
) -> str:
    """Return the key of a leaderboard. Results under another version of `baseline` or a benchmark are not comparable.

    A benchmark counts by its type even if `models` omits it, so that listing it does not change the key.
    """
    settings = tables.study.settings
    entries = {entry.name: entry for entry in (*settings.spare_models, *settings.models)}
    type_names = (entries[name].type if name in entries else name for name in settings.rivals)
    versions = [
        (MODELS[name].type_id, MODELS[name].get_behavior_version(baseline.task, symbol_count))
        for name in type_names
        if name in MODELS
    ]
    return _add_versions(settings_digest, [*_list_behavior_versions(tables, baseline, symbol_count), *versions])


def _list_behavior_versions(tables: ModelInputSteps, model: StudyModel, symbol_count: int) -> list[tuple[str, int]]:
    versions = [(step.table, step.behavior_version) for step in tables.get_input_steps(model)]
    for member in model.family:
        versions.append((member.type.type_id, member.type.get_behavior_version(member.task, symbol_count)))
        versions += [(feature.name, feature.behavior_version) for feature in member.features]
    return versions


def _add_versions(identity: str, versions: Sequence[tuple[str, int]]) -> str:
    """Return `identity` itself while every version is 1."""
    raised = sorted({(name, version) for name, version in versions if version != 1})
    return compute_digest(identity, raised) if raised else identity


def _describe_model(study: Study, model: StudyModel) -> dict[str, object]:
    task = model.task
    return {
        "type": [model.type.type_id, get_plugin_version(model.type)],
        "params": model.params.model_dump(mode="json", exclude_defaults=True),
        "task": [task.target, task.kind, task.horizons, task.levels, task.bars_per_day, task.seed],
        "features": [[feature.name, get_plugin_version(feature.compute)] for feature in model.features],
        "fit_stride": model.fit_stride,
        "memory_budget": study.settings.memory_budget if model.needs.tokens else None,
        "parents": {parent.name: _describe_model(study, parent) for parent in model.parents},
    }


def _describe_label(label: Label) -> dict[str, JsonValue]:
    return {"kind": label.kind, **label.model_dump(mode="json", exclude_defaults=True)}

"""The identities that release 0.2.1 stored, which hashed its source text.

`identity_migration.json` holds that release's source digests and field names, from which its identities are computed
again exactly. A workspace that has recorded one goes on using it, so no record is rewritten. Each function returns
None for a model, feature or label that the release did not have. The JSON file and the digests' layouts never change.
"""

import re
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path

from pydantic import BaseModel, JsonValue

from purgeline.assets.study.resolved_study import Study, StudyModel
from purgeline.warehouse.features.feature import Feature
from purgeline.warehouse.labels.label import Label
from purgeline.warehouse.splits.split_plan import SplitPlan
from purgeline.warehouse.store.code_version import get_plugin_version
from purgeline.warehouse.store.hashing import compute_digest
from purgeline.warehouse.store.records import FrozenRecord

_TASK_FIELDS = ("target", "kind", "horizons", "levels", "bars_per_day", "seed", "device")
_BUCKETS = {"fine": 1, "medium": 5, "coarse": 30}


class _LegacyModel(FrozenRecord):
    params: list[str]
    sources: list[int]


class _LegacyFeatures(FrozenRecord):
    """The features of one module. In `names`, N stands for any number."""

    names: set[str]
    sources: list[int]


class _LegacyRelease(FrozenRecord):
    """Each `sources` list indexes `source_digests`."""

    source_digests: list[str]
    fit_sources: list[int]
    step_code_versions: dict[str, str]
    models: dict[str, _LegacyModel]
    features: list[_LegacyFeatures]
    label_fields: dict[str, list[str]]


def compute_legacy_configuration_id(study: Study, model: StudyModel, training_data: object) -> str | None:
    """Return the id under which the ledger recorded the trials and holdout reads of `model`."""
    if not _is_supported(study, model):
        return None
    sources = [source for member in model.family for source in _list_model_sources(member)]
    sources += [source for member in model.family for source in _list_feature_sources(member.features)]
    return compute_digest(
        _describe_model(study, model), _describe_label(study.target), _digest_sources(sources), training_data
    )


def compute_legacy_signature(study: Study, model: StudyModel, geometry: SplitPlan) -> str | None:
    """Return the `signature` of the served versions of `model`."""
    if not _is_supported(study, model):
        return None
    settings, code_versions = study.settings, _load_release().step_code_versions
    grid = {"stride": study.stride, "interval": study.calendar.interval, "calendar": study.dataset.calendar_name}
    stores = []
    if any(member.needs.tokens for member in model.family):
        backbone = {"backbone": settings.backbone, "variates": list(dict.fromkeys(settings.backbone_variates))}
        stores.append(compute_digest({**backbone, **grid}, code_versions["embeddings"]))
    if any(member.needs.sequences for member in model.family):
        buckets = {name: bucket for name, bucket in _BUCKETS.items() if bucket <= study.calendar.slots_per_day}
        stores.append(compute_digest({"buckets": buckets, **grid}, code_versions["sequences"]))
    features = _digest_sources(_list_feature_sources(model.features))
    bars = study.calendar.interval, study.dataset.calendar_name, settings.leader
    target = _describe_label(study.labels[model.task.target])
    definition = _compute_fit_definition(study, model)
    return compute_digest(definition, features, stores, bars, target, geometry.universe, geometry.folds)


def compute_legacy_refit_fingerprint(study: Study, model: StudyModel, block_name: str, rows_digest: str) -> str | None:
    """Return the fingerprint of a refit's block, which is the only record of the rows that it was trained on."""
    if not _is_supported(study, model):
        return None
    definition = compute_digest(_load_release().step_code_versions["refits"], _compute_fit_definition(study, model))
    return compute_digest(definition, block_name, (), rows_digest)


@cache
def _load_release() -> _LegacyRelease:
    return _LegacyRelease.model_validate_json(Path(__file__).with_suffix(".json").read_bytes())


def _is_supported(study: Study, model: StudyModel) -> bool:
    has_labels = {study.target.kind, model.task.kind} <= _load_release().label_fields.keys()
    return has_labels and all(
        _list_model_sources(member) and all(_list_feature_sources([feature]) for feature in member.features)
        for member in model.family
    )


def _compute_fit_definition(study: Study, model: StudyModel) -> str:
    sources = _look_up_sources(_load_release().fit_sources)
    sources += [source for member in model.family for source in _list_model_sources(member)]
    return compute_digest({"name": model.name, **_describe_model(study, model)}, _digest_sources(sources))


def _list_model_sources(model: StudyModel) -> list[str]:
    if plugin_version := get_plugin_version(model.type):
        return [plugin_version]
    legacy = _load_release().models.get(model.type.type_id)
    return _look_up_sources(legacy.sources) if legacy else []


def _list_feature_sources(features: Iterable[Feature]) -> list[str]:
    sources = []
    for feature in features:
        if plugin_version := get_plugin_version(feature.compute):
            sources.append(plugin_version)
        else:
            sources += _find_built_in_sources(feature.name)
    return sources


@cache
def _find_built_in_sources(feature_name: str) -> list[str]:
    pattern = re.sub(r"\d+", "N", feature_name)
    return next((_look_up_sources(group.sources) for group in _load_release().features if pattern in group.names), [])


def _look_up_sources(indices: Iterable[int]) -> list[str]:
    return [_load_release().source_digests[index] for index in indices]


def _digest_sources(sources: Iterable[str]) -> str:
    return compute_digest(sorted(set(sources)))


def _describe_model(study: Study, model: StudyModel) -> dict[str, object]:
    legacy = _load_release().models.get(model.type.type_id)
    description: dict[str, object] = {
        "type": model.type_name,
        "params": _dump_fields(model.params, legacy.params) if legacy else model.params,
        "task": {name: getattr(model.task, name) for name in _TASK_FIELDS},
        "features": model.feature_names,
        "fit_stride": model.fit_stride,
    }
    if model.needs.tokens:
        description["memory_budget"] = study.settings.memory_budget
    if model.parents:
        description["parents"] = {parent.name: _describe_model(study, parent) for parent in model.parents}
    return description


def _describe_label(label: Label) -> dict[str, JsonValue]:
    return _dump_fields(label, _load_release().label_fields[label.kind])


def _dump_fields(settings: BaseModel, legacy_fields: Collection[str]) -> dict[str, JsonValue]:
    """Return the `legacy_fields` of `settings`, and any later field that is not at its default."""
    changed = settings.model_dump(mode="json", exclude_defaults=True)
    return changed | settings.model_dump(mode="json", include=set(legacy_fields))

"""Resolves the names in a study's settings, and rejects inconsistent settings before anything is built."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Protocol

from purgeline.assets.study.settings import CONTROL_LABELS, SUBGROUP_FEATURES, ModelEntry, StudySettings
from purgeline.assets.study.slot_conversion import resolve_embargo, to_slot_count, validate_exchange_stride
from purgeline.ml.models.contract import Model, Needs, Params, Task
from purgeline.ml.models.registry import MODELS
from purgeline.ml.models.sequences import BRANCHES
from purgeline.warehouse.as_of.registry import resolve_as_of_tables
from purgeline.warehouse.as_of.table import select_as_of_table_names
from purgeline.warehouse.calendars.settings import ALWAYS_OPEN
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.features.feature import Feature
from purgeline.warehouse.features.registry import FEATURE_SETS
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.labels.label import Label
from purgeline.warehouse.labels.registry import LABEL_TYPES
from purgeline.warehouse.settings import look_up_name, validate_settings

_RESERVED_COLUMNS = ("symbol", "origin", "role", "month", "held_out")


@dataclass(frozen=True)
class PluginCatalog:
    """The models and features that a workspace's plugins add to the built-in ones."""

    models: Mapping[str, type[Model]] = field(default_factory=dict)
    features: Mapping[str, Feature] = field(default_factory=dict)


@dataclass(frozen=True)
class StudyModel:
    """A model of a study, with its type, params, features and parents resolved."""

    name: str
    description: str
    type: type[Model]
    params: Params
    task: Task
    needs: Needs
    features: tuple[Feature, ...]
    fit_stride: int
    parents: tuple[StudyModel, ...] = ()

    @property
    def family(self) -> list[StudyModel]:
        """The model's ancestors, followed by the model itself."""
        return [*(ancestor for parent in self.parents for ancestor in parent.family), self]

    @property
    def type_name(self) -> str:
        """The short form of its `type_id`, which a fit's `settings.json` stores."""
        return self.type.type_id.rpartition(".")[2]

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(feature.name for feature in self.features)


class KindRules(Protocol):
    """The part of a `ForecastKind` that resolving a study needs."""

    required_features: ClassVar[tuple[str, ...]]

    def get_settings_error(self, study: Study) -> str | None: ...


class Study:
    """A study with its horizons, labels, features and models resolved against its dataset."""

    def __init__(
        self,
        name: str,
        settings: StudySettings,
        dataset: Dataset,
        catalog: PluginCatalog,
        has_explicit_dates: bool,
        get_kind: Callable[[str], KindRules],
    ) -> None:
        """Resolve `settings`, or raise `DataError`.

        `has_explicit_dates` is true if the user, rather than the recipe, set the holdout or the start of validation.
        `get_kind` returns the forecast kind for a kind of label.
        """
        self.has_explicit_dates = has_explicit_dates
        self._get_kind = get_kind
        self.name = name
        self.settings = settings
        self.dataset = dataset
        self.calendar = calendar = dataset.trading_calendar
        self.horizons = tuple(sorted({to_slot_count(horizon, calendar, "horizons") for horizon in settings.horizons}))
        self.stride = to_slot_count(settings.stride, calendar, "stride")
        default_coverage = 0.8 if dataset.has_exchange_calendar else 0.0
        self.min_coverage = default_coverage if settings.min_coverage is None else settings.min_coverage
        if dataset.calendar != ALWAYS_OPEN:
            validate_exchange_stride(calendar, self.stride, self.horizons[0])
        self.embargo = resolve_embargo(settings.split, self.horizons[-1] * calendar.interval)
        implied_labels = [
            "return",
            *(CONTROL_LABELS[control] for control in settings.controls if control in CONTROL_LABELS),
        ]
        if settings.costs_bps:
            implied_labels.append("traded_return")
        specs = {**{label: {} for label in implied_labels}, **settings.labels}
        self.labels = {label: _resolve_label(label, spec) for label, spec in specs.items()}
        for label in implied_labels:
            if self.labels[label].kind != label:
                raise DataError(f"labels.{label}: this name is reserved for the label of that kind.")
        self.target = look_up_name(settings.target, self.labels, "target")

        feature_sets = {label: make_features(calendar) for label, make_features in FEATURE_SETS.items()}
        self._feature_sets = {
            label: [feature for feature in features if not self._find_missing_tables(feature)]
            for label, features in feature_sets.items()
        }
        self._features_by_name = {feature.name: feature for features in feature_sets.values() for feature in features}
        for category, plugins, built_in in (
            ("feature", catalog.features, {**self._features_by_name, **feature_sets}),
            ("model", catalog.models, MODELS),
        ):
            if conflicts := plugins.keys() & {*built_in, *_RESERVED_COLUMNS}:
                raise DataError(f"plugins: the {category} name {min(conflicts)} is Purgeline's own. Choose another.")
        self._features_by_name |= catalog.features
        self._model_types = MODELS | dict(catalog.models)
        self.models: dict[str, StudyModel] = {}
        for entry in settings.models:
            self._register_model(entry, ())
        names = [entry.name for entry in settings.models]
        names += self.models.keys() - names
        if len({name.replace("-", "_").lower() for name in names}) < len(names):
            raise DataError("models: two have the same name, or names that differ only in case, - or _. Rename one.")
        for key, model_name in {"finalist": settings.finalist, "serve": settings.serve}.items():
            if model_name:
                look_up_name(model_name, self.models, key)
        for model_name in settings.audited:
            look_up_name(model_name, self.models, "audited")
        regimes = _deduplicate_features(self._resolve_features(settings.regimes, "regimes"))
        self.regimes = [feature.name for feature in regimes]
        declared = [*self._resolve_features([*settings.features, *settings.extra_features], "features"), *regimes]
        for model in self.models.values():
            if error := get_kind(model.task.kind).get_settings_error(self):
                raise DataError(error)
        subgroup_features = [SUBGROUP_FEATURES[name] for name in settings.subgroups if name in SUBGROUP_FEATURES]
        declared += self._resolve_features(subgroup_features, "features")
        self.features = _deduplicate_features(
            [*declared, *(feature for model in self.models.values() for feature in model.features)]
        )
        self.baselines = [
            label for label in dict.fromkeys([settings.baseline, *settings.rivals]) if label in self.models
        ]

    def _find_missing_tables(self, feature: Feature) -> list[str]:
        """Return the names of the as-of tables that `feature` reads and the dataset lacks."""
        return [
            name for name in select_as_of_table_names(feature.reads) if name not in resolve_as_of_tables(self.dataset)
        ]

    def _resolve_features(self, names: Iterable[str], setting_path: str) -> list[Feature]:
        """Return the features that `names` refer to. `setting_path` prefixes any error.

        A feature set yields only the features that the dataset supports. A feature that is named directly must be
        supported.
        """
        features = []
        for name in names:
            features += look_up_name(
                name,
                self._feature_sets | {label: [feature] for label, feature in self._features_by_name.items()},
                setting_path,
            )
            if name in self._features_by_name and (missing := self._find_missing_tables(self._features_by_name[name])):
                raise DataError(f"{setting_path}: {name} needs `{missing[0]}:` in the dataset.")
        return features

    def _register_model(self, entry: ModelEntry, descendants: tuple[str, ...]) -> StudyModel:
        """Register the model of `entry` after its parents, and return it. `descendants` is used to detect cycles.

        A parent that the study does not list is resolved as a preset, or else as a model type.
        """
        if entry.name in descendants:
            cycle = " needs ".join([*descendants[descendants.index(entry.name) :], entry.name])
            raise DataError(f"models.{entry.name}: {cycle}. A model cannot descend from itself.")
        if entry.name not in self.models:
            model = self._resolve_model(entry)
            entries = {name: ModelEntry.model_construct(name=name, type=name) for name in self._model_types}
            entries |= {
                listed_entry.name: listed_entry for listed_entry in (*self.settings.spare_models, *self.settings.models)
            }
            parents = (
                look_up_name(name, entries, f"models.{entry.name} needs a parent") for name in model.needs.parents
            )
            registered_parents = tuple(self._register_model(parent, (*descendants, entry.name)) for parent in parents)
            self.models[entry.name] = replace(model, parents=registered_parents)
        return self.models[entry.name]

    def _resolve_model(self, entry: ModelEntry) -> StudyModel:
        settings = self.settings
        setting_path = f"models.{entry.name}"
        model_type = look_up_name(entry.type, self._model_types, setting_path)
        params = validate_settings(model_type.params_type, entry.params, f"{setting_path}.params")
        target = look_up_name(entry.target or settings.target, self.labels, f"{setting_path}.target")
        task = Task(
            target.name,
            target.kind,
            target.get_horizons(self.horizons),
            settings.levels,
            self.calendar.slots_per_day,
            settings.seed,
        )
        needs = model_type(params, task).needs()
        if target.kind not in needs.kinds:
            raise DataError(
                f"{setting_path}: it forecasts {' or '.join(needs.kinds)}, "
                f"but its target {target.name} is {target.kind}."
            )
        for name, expected_kind in needs.labels.items():
            if (actual_kind := look_up_name(name, self.labels, f"{setting_path} needs a label").kind) != expected_kind:
                raise DataError(
                    f"{setting_path}: it needs the label {name} to be {expected_kind}, and it is {actual_kind}."
                )
        for name in needs.sequences:
            bucket, _ = look_up_name(name, BRANCHES, f"{setting_path} needs a sequence")
            if self.calendar.slots_per_day < bucket:
                raise DataError(
                    f"{setting_path}: its {name} branch has buckets of {bucket} bars, and a session has only "
                    f"{self.calendar.slots_per_day}. Use a finer `interval`, or leave the model out."
                )
        required_features = [*needs.features, *self._get_kind(target.kind).required_features]
        features = self._resolve_features(required_features, setting_path)
        if needs.learns:
            base_features = settings.features if entry.features is None else entry.features
            candidates = self._resolve_features(
                [*base_features, *settings.extra_features, *entry.extra_features], setting_path
            )
            excluded = self._resolve_features(entry.without, f"{setting_path}.without")
            features += [feature for feature in candidates if feature not in excluded]
            if not (features or needs.tokens or needs.sequences or needs.parents):
                raise DataError(f"{setting_path}: it has no feature to learn from.")
        fit_stride = to_slot_count(entry.fit_stride or settings.fit_stride or self.stride, self.calendar, "fit_stride")
        if fit_stride % self.stride:
            raise DataError(
                f"{setting_path}: its fit_stride must be a multiple of the stride, {self.stride}, but is {fit_stride}."
            )
        description = entry.description or (model_type.__doc__ or entry.name).strip().splitlines()[0]
        return StudyModel(
            entry.name, description, model_type, params, task, needs, _deduplicate_features(features), fit_stride
        )


def _deduplicate_features(features: Iterable[Feature]) -> tuple[Feature, ...]:
    return tuple({feature.name: feature for feature in features}.values())


def _resolve_label(name: str, spec: Mapping[str, object]) -> Label:
    settings = dict(spec)
    label_type = look_up_name(str(settings.pop("kind", name)), LABEL_TYPES, f"labels.{name}")
    return validate_settings(label_type, settings | {"name": name}, f"labels.{name}")

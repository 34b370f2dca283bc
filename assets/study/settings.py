"""The settings of a study, after its recipe has supplied the defaults."""

from datetime import timedelta
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, JsonValue

from purgeline.ml.scores.registry import find_metric, get_metric, list_metrics
from purgeline.warehouse.settings import Names, Settings, suggest_name, wrap_scalar
from purgeline.warehouse.splits.settings import SplitSettings
from purgeline.warehouse.timestamps import format_duration, parse_duration


def _parse_bar_length(value: object) -> int | str:
    if isinstance(value, int) and not isinstance(value, bool) and 0 < value <= 100_000:
        return value
    if isinstance(value, str) and not value.isdigit() and (length := parse_duration(value)) > timedelta(0):
        return format_duration(length)
    raise ValueError("must be a number of bars from 1 to 100000, or a duration such as 15m")


def _validate_levels(levels: tuple[float, ...]) -> tuple[float, ...]:
    if not levels or not all(0 < level < 1 for level in levels):
        raise ValueError("must lie between 0 and 1")
    return tuple(sorted(set(levels)))


def _validate_metric(name: str) -> str:
    if not find_metric(name):
        raise ValueError(f"{name!r} is unknown. {suggest_name(name, [metric.name for metric in list_metrics()])}")
    return name


def _validate_ranking_metric(name: str) -> str:
    if get_metric(name).higher_is_better is None:
        raise ValueError(f"{name!r} is a diagnostic, which cannot rank models. List it under `beside`")
    return name


MetricName = Annotated[str, AfterValidator(_validate_metric)]
Levels = Annotated[tuple[float, ...], Field(max_length=999), AfterValidator(_validate_levels)]
BarLength = Annotated[int | str, BeforeValidator(_parse_bar_length)]
Control = Literal["time_shift", "independent", "decodable", "volatility", "shuffled_embeddings", "scaled_target"]
Subgroup = Literal["volatility", "traded_value", "time_of_day", "year", "stress"]
# The feature whose thresholds define each subgroup.
SUBGROUP_FEATURES = {"volatility": "log_scale", "traded_value": "traded_value", "stress": "log_scale"}
# The negative controls. A model that shows skill on one is a probable leak.
PLACEBO_CONTROLS: frozenset[Control] = frozenset({"time_shift", "independent"})
# The label on which each of these controls refits the finalist.
CONTROL_LABELS = {"volatility": "log_realized_volatility", "scaled_target": "scaled_return"}


class ModelEntry(Settings):
    """One item of `models:`. `features` overrides the study's features, and `target` the label to forecast."""

    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,99}$")
    type: str
    params: dict[str, JsonValue] = Field(default_factory=dict)
    features: Names | None = None
    extra_features: Names = ()
    without: Names = ()
    target: str | None = None
    fit_stride: BarLength | None = None
    description: str | None = None


class Ranking(Settings):
    """The leaderboard's settings: `by` is the metric to sort on, best first, and `beside` lists other metrics."""

    by: Annotated[MetricName, AfterValidator(_validate_ranking_metric)]
    beside: Annotated[tuple[MetricName, ...], BeforeValidator(wrap_scalar)] = ()


class StudySettings(Settings):
    """The settings of one study.

    Skill is measured against `baseline`, which is always fitted, and against each of `rivals` that is in `models`.
    `labels` maps a label name to the settings of its kind, and `kind` defaults to the name. `spare_models` are the
    recipe's presets, which supply any parent that `models` omits.
    """

    recipe: str
    dataset: str
    size: Literal["quick", "full"] = "quick"
    models: tuple[ModelEntry, ...]
    spare_models: tuple[ModelEntry, ...] = Field((), exclude=True)
    baseline: str
    rivals: Names = ()
    ranking: Ranking
    labels: dict[str, dict[str, JsonValue]]
    target: str
    horizons: Annotated[tuple[BarLength, ...], BeforeValidator(wrap_scalar), Field(min_length=1, max_length=500)]
    levels: Levels = (0.05, 0.25, 0.5, 0.75, 0.95)
    stride: BarLength = 1
    fit_stride: BarLength | None = None
    features: Names = ()
    extra_features: Names = ()
    regimes: Names = Field((), description="Features whose terciles define additional metric slices")
    subgroups: tuple[Subgroup, ...] = Field((), description="More slices, with thresholds from the training rows")
    backbone: str = "amazon/chronos-bolt-tiny"
    backbone_variates: tuple[Literal["volatility"], ...] = ()
    leader: str | None = Field(None, description="The symbol that cross-asset features follow")
    split: SplitSettings = SplitSettings()
    min_coverage: float | None = Field(None, ge=0, le=1, description="By default 0.8 on an exchange, else 0")
    memory_budget: ByteSize | None = None
    costs_bps: tuple[Annotated[float, Field(ge=0, le=10_000)], ...] = Field(
        (0, 2, 5, 10), max_length=100, description="Round trip"
    )
    controls: tuple[Control, ...] = ("time_shift", "independent")
    control_rows: int = Field(20_000, ge=200, description="The most rows of each role that a control uses")
    finalist: str | None = Field(None, description="The model under control; by default the validation leader")
    audited: Names = Field((), description="Models whose implausible scores are known not to be a leak")
    serve: str | Literal[False] | None = Field(None, description="The model that issues forecasts; `false` for none")
    seed: int = Field(0, ge=0, lt=2**31)

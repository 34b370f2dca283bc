"""The path forecast kind: a distribution for each step, stored in `steps`, from which paths are sampled."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from purgeline.assets.model_io.data_loader import ModelDataLoader
from purgeline.assets.model_io.forecast_tables import (
    PREDICTIONS_TABLE,
    forecast_to_rows,
    validate_shape,
)
from purgeline.assets.model_io.kinds.forecast_kind import (
    MetricLosses,
    PredictionTables,
    RowLosses,
    Scorer,
    StoredLossKind,
    select_benchmarks,
)
from purgeline.assets.steps.inputs.joins import ORIGIN_KEYS, align_to_origins, get_symbol_runs
from purgeline.assets.study.resolved_study import Study, StudyModel
from purgeline.assets.study.trading_days import make_day_bootstrap
from purgeline.ml.distributions import marginals
from purgeline.ml.distributions.derived import derive_forecasts
from purgeline.ml.distributions.sampling import compute_row_keys
from purgeline.ml.distributions.steps import STEP_LEVELS, Steps
from purgeline.ml.errors import ModelError
from purgeline.ml.models.contract import Forecast
from purgeline.ml.models.paths.inputs import SCALE_FEATURE, convert_log_scale
from purgeline.ml.scores.bootstrap import DayBootstrap, Score
from purgeline.ml.scores.metric import PathLoss
from purgeline.ml.scores.path_losses import PathLosses, compute_path_losses, select_loss_rows
from purgeline.ml.scores.paths import compute_path_row_loss, compute_path_scores
from purgeline.ml.scores.quantiles import format_level_name
from purgeline.ml.scores.registry import find_metric
from purgeline.warehouse.arrays import Floats, Ints, to_epoch_microseconds
from purgeline.warehouse.contracts.contract import TableContract
from purgeline.warehouse.contracts.paths import INDEPENDENT, MARGINAL_PARAMETERS, build_steps_contract
from purgeline.warehouse.role import Role

PATH_LOSSES = ("crps", "energy", "variogram")
_KNOT_COLUMNS = [format_level_name(level) for level in STEP_LEVELS]
# Traced for a metric that has no `path_loss`.
_DEFAULT_PATH_LOSS = PathLoss("crps")
_LOADING_PREFIX = "loading_"
# Losses are keyed `part/loss`. The parts are the model itself, its per-step losses, and a copula with independent
# steps.
_MODEL_PART = "own"
_STEP_CRPS_KEY = "each step/crps"


class PathKind(StoredLossKind):
    """Forecasts of `Steps`. The task's horizons are the steps, and `predictions` holds quantities of sampled paths."""

    table = "steps"
    index_column = "step"
    # The same scale feature defines the tail events of every path model.
    required_features = (SCALE_FEATURE,)
    loss_names = PATH_LOSSES
    uses_all_cores = True

    def validate(self, forecast: Forecast, row_count: int, model: StudyModel) -> Forecast:
        if not isinstance(provided := getattr(forecast, "steps", None), Steps):
            raise ModelError(f"{model.name} forecasts a path. Return `purgeline.Forecast(steps=purgeline.Steps(...))`.")
        shape = {"rows": row_count, "steps": len(model.task.horizons)}
        steps = Steps(
            *(validate_shape(getattr(provided, name), shape, model.name, name) for name in MARGINAL_PARAMETERS)
        )
        if provided.knots is not None:
            knots = validate_shape(provided.knots, shape | {"levels": len(STEP_LEVELS)}, model.name, "knots")
            steps = replace(steps, knots=np.sort(knots))
        if provided.loadings is not None:
            rank = np.shape(provided.loadings)[-1]
            steps = replace(
                steps, loadings=validate_shape(provided.loadings, shape | {"rank": rank}, model.name, "loadings")
            )
        return Forecast(steps=steps)

    def to_table(
        self, loader: ModelDataLoader, model: StudyModel, origins: pl.DataFrame, forecast: Forecast
    ) -> PredictionTables:
        assert forecast.steps
        predictions = _derive_prediction_rows(loader, model, origins, forecast.steps)
        return {PREDICTIONS_TABLE: predictions, self.table: _steps_to_rows(origins, forecast.steps)}, 0

    def from_table(self, rows: pl.DataFrame, model: StudyModel, keys: Sequence[str]) -> tuple[pl.DataFrame, Forecast]:
        rows = rows.sort(*keys, "step")
        step_count = len(model.task.horizons)

        def stack_columns(names: Sequence[str]) -> Floats | None:
            present = [name for name in names if name in rows.columns and not rows[name].has_nulls()]
            return rows.select(present).to_numpy(order="c").reshape(-1, step_count, len(present)) if present else None

        mu, scale, df = (rows[name].to_numpy().reshape(-1, step_count) for name in MARGINAL_PARAMETERS)
        steps = Steps(mu, scale, df, stack_columns(_KNOT_COLUMNS), stack_columns(_get_loading_columns(rows)))
        return rows.select(keys).gather_every(step_count), Forecast(steps=steps)

    def contract(self, study: Study, rows: pl.DataFrame, roles: Sequence[Role]) -> TableContract:
        knot_columns = [name for name in _KNOT_COLUMNS if name in rows.columns]
        return build_steps_contract(knot_columns, _get_loading_columns(rows), roles)

    def compute_losses(
        self, loader: ModelDataLoader, model: StudyModel, origins: pl.DataFrame, forecast: Forecast
    ) -> RowLosses:
        steps = forecast.steps
        assert steps
        truth = loader.load_outcomes(origins, model.task.target)
        sampling = _get_sampling_inputs(loader, origins)
        variants = {_MODEL_PART: steps} | (
            {} if steps.loadings is None else {INDEPENDENT: replace(steps, loadings=None)}
        )
        parts = {
            part: compute_path_losses(variant, truth, *sampling, loader.tables.study.horizons)
            for part, variant in variants.items()
        }
        keyed_losses = {f"{part}/{name}": values for part, losses in parts.items() for name, values in losses.items()}
        return keyed_losses | {_STEP_CRPS_KEY: marginals.compute_marginal_crps(steps, truth).astype(np.float32)}

    def get_loss_columns(self, losses: RowLosses) -> list[pl.Series]:
        crps, steps = (_select_part(losses, _MODEL_PART)[name][:, 0] for name in ("step_crps", "step_count"))
        return [
            pl.Series("crps", crps.astype(np.float64), nan_to_null=True),
            pl.Series("steps", steps.astype(np.int32)),
        ]

    def select_metric_losses(
        self, stored_losses: RowLosses, metric: str, horizon: int | None, horizons: Sequence[int]
    ) -> MetricLosses:
        model_losses = _select_part(stored_losses, _MODEL_PART)
        definition = find_metric(metric)
        path_loss = (definition.path_loss if definition else None) or _DEFAULT_PATH_LOSS
        if path_loss.key == "step_crps" and horizon:
            loss = stored_losses[_STEP_CRPS_KEY][:, horizon - 1]
            displayed_horizon = next(candidate for candidate in horizons if candidate >= horizon)
        else:
            loss = compute_path_row_loss(model_losses, path_loss.key, horizons.index(horizon) if horizon else None)
            displayed_horizon = horizon or horizons[-1]
        if path_loss.miss_name:
            loss = 1 - loss
        severity = compute_path_row_loss(model_losses)
        return MetricLosses(path_loss.miss_name or path_loss.key, displayed_horizon, loss, severity)

    def score_losses(
        self, study: Study, model: StudyModel, origins: pl.DataFrame, losses: Mapping[str, RowLosses]
    ) -> Scorer:
        baselines = {name: losses[name] for name in select_benchmarks(study, model, losses)}
        return PathScorer(study, model, origins, losses[model.name], baselines)

    def get_settings_error(self, study: Study) -> str | None:
        if INDEPENDENT in study.models:
            return f"models.{INDEPENDENT}: this name is reserved for a copula's baseline. Choose another."
        return None

    def get_horizon_target(self, target: str) -> str:
        return "return"

    def get_horizons(self, study: Study, model: StudyModel) -> tuple[int, ...]:
        return study.horizons

    def is_finite(self, forecast: Forecast) -> bool:
        assert forecast.steps
        values = np.append(forecast.steps.mu, forecast.steps.scale)
        return bool(values.size and np.isfinite(values).all())

    def compute_tolerance_scale(self, magnitudes: Floats, columns: Sequence[str]) -> Floats:
        tolerance_scale: Floats = np.maximum(magnitudes, magnitudes[columns.index("scale")])
        return tolerance_scale


@dataclass(frozen=True)
class PathScorer(Scorer):
    """Scores one path model from its losses at `origins` and those of its baselines."""

    model_losses: PathLosses
    baselines: Mapping[str, PathLosses]

    def compute_scores(self, row_indices: Ints, brief: bool) -> Iterator[tuple[str, int | None, Score]]:
        """Yield (target, horizon, score) for `row_indices`. `brief` omits the detailed scores.

        A score at a horizon covers the path up to that horizon, and its target is `return`.
        """
        bootstrap = make_day_bootstrap(self.study, self.origins["origin"].gather(row_indices))
        target = self.model.task.target
        benchmarks = {name: _select_part(losses, _MODEL_PART) for name, losses in self.baselines.items()}
        benchmarks[INDEPENDENT] = _select_part(self.model_losses, INDEPENDENT)
        benchmarks = {name: select_loss_rows(losses, row_indices) for name, losses in benchmarks.items() if losses}
        for score in compute_path_scores(
            select_loss_rows(_select_part(self.model_losses, _MODEL_PART), row_indices), benchmarks, bootstrap, brief
        ):
            yield (
                (target, None, score)
                if score.horizon is None
                else ("return", self.study.horizons[score.horizon], score)
            )
        if not brief:
            for step, score in self._compute_step_skills(row_indices, bootstrap):
                yield target, step, score

    def _compute_step_skills(self, row_indices: Ints, bootstrap: DayBootstrap) -> Iterator[tuple[int, Score]]:
        for name, baseline in self.baselines.items():
            pairs = zip(
                self.model_losses[_STEP_CRPS_KEY][row_indices].T, baseline[_STEP_CRPS_KEY][row_indices].T, strict=True
            )
            for index, (model_crps, baseline_crps) in enumerate(pairs):
                if known_count := int(np.isfinite(model_crps).sum()):
                    yield (
                        index + 1,
                        Score(
                            "step_crps_skill",
                            index,
                            1 - bootstrap.compute_sum(model_crps) / bootstrap.compute_sum(baseline_crps),
                            known_count,
                            name,
                        ),
                    )

    def get_row_losses(self, loss: str) -> Floats | None:
        return _get_part_row_losses(self.model_losses, loss)

    def get_stored_losses(self) -> RowLosses:
        return self.model_losses

    def get_independent_losses(self) -> RowLosses:
        # A copula does not change the marginal distributions, so only whole-path losses can evaluate it.
        losses = {loss: _get_part_row_losses(self.model_losses, loss, INDEPENDENT) for loss in PATH_LOSSES[1:]}
        return {loss: values for loss, values in losses.items() if values is not None}


def _steps_to_rows(origins: pl.DataFrame, steps: Steps) -> pl.DataFrame:
    """Return `steps` as one row per origin and step."""
    row_count, step_count = steps.mu.shape
    columns = {"step": np.tile(np.arange(1, step_count + 1, dtype=np.int32), row_count)}
    columns |= {name: getattr(steps, name).ravel() for name in MARGINAL_PARAMETERS}
    if steps.knots is not None:
        columns |= dict(zip(_KNOT_COLUMNS, steps.knots.reshape(row_count * step_count, -1).T, strict=True))
    if steps.loadings is not None:
        columns |= {
            f"{_LOADING_PREFIX}{index}": values
            for index, values in enumerate(steps.loadings.reshape(row_count * step_count, -1).T, start=1)
        }
    return origins[np.repeat(np.arange(row_count), step_count)].hstack(pl.DataFrame(columns))


def _get_loading_columns(rows: pl.DataFrame) -> list[str]:
    return [name for name in rows.columns if name.startswith(_LOADING_PREFIX)]


def _get_sampling_inputs(loader: ModelDataLoader, origins: pl.DataFrame) -> tuple[Ints, Floats]:
    """Return the RNG key and the tail event scale of each of `origins`, which all models share."""
    study = loader.tables.study
    runs = get_symbol_runs(origins)
    symbol = np.repeat(np.arange(runs.height), runs["len"].to_numpy())
    keys = compute_row_keys(
        runs["value"].to_list(), symbol, to_epoch_microseconds(origins["origin"]), study.settings.seed
    )
    log_scales = align_to_origins(
        origins, loader.scan_step(loader.tables.features).select(*ORIGIN_KEYS, SCALE_FEATURE)
    )[SCALE_FEATURE].to_numpy()
    return keys, convert_log_scale(log_scales, study.calendar.slots_per_day)


def _derive_prediction_rows(
    loader: ModelDataLoader, model: StudyModel, origins: pl.DataFrame, steps: Steps
) -> pl.DataFrame:
    """Return prediction rows for each quantity of the paths sampled from `steps`, and for each tail probability.

    They cover each of the study's horizons at `origins`.
    """
    horizons = loader.tables.study.horizons
    derived = derive_forecasts(steps, *_get_sampling_inputs(loader, origins), horizons, model.task.levels)
    tails = {"tail_fall": Forecast(point=derived.p_fall), "tail_rise": Forecast(point=derived.p_rise)}
    frames = (
        forecast_to_rows(origins, forecast, replace(model.task, target=target, horizons=horizons), model.name)[0]
        for target, forecast in (derived.forecasts | tails).items()
    )
    return pl.concat(frames, how="diagonal")


def _get_part_row_losses(losses: PathLosses, loss: str, part: str = _MODEL_PART) -> Floats | None:
    """Return `loss` for each row of `part` in `losses`, or None if that part or path loss does not exist."""
    part_losses = _select_part(losses, part)
    return compute_path_row_loss(part_losses, loss) if {loss, f"step_{loss}"} & part_losses.keys() else None


def _select_part(losses: PathLosses, part: str) -> PathLosses:
    return {name.partition("/")[2]: values for name, values in losses.items() if name.startswith(f"{part}/")}

"""The settings under a study's `split:` key, and their validation."""

from datetime import datetime, timedelta
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, model_validator

from purgeline.warehouse.settings import Duration, Instant, Names, Settings


def _parse_fraction_or_date(value: object) -> float | datetime:
    if isinstance(value, int | float) and 0 <= value < 1:
        return float(value)
    try:
        start: datetime = TypeAdapter(Instant).validate_python(value)
    except ValidationError:
        raise ValueError(
            f"must be a fraction in [0, 1), such as 0.1, or a start date, such as 2024-01-31, got {value!r}"
        ) from None
    return start


SplitBoundary = Annotated[float | datetime, BeforeValidator(_parse_fraction_or_date)]


class SplitSettings(Settings):
    """A study's split. `validation`, `holdout` and `stop` are each a fraction or a start date.

    `validation` and `holdout` are fractions of the dataset's time, and `stop` (early stopping) of the training time. A
    walk-forward split divides validation into `folds` equal parts, or at each calendar `period`. Each fold trains on
    all earlier data, or on the last `window` of it.
    """

    scheme: Literal["static", "walk-forward", "per-symbol", "unpurged"] = "static"
    stop: SplitBoundary = 0.1
    validation: SplitBoundary | None = Field(None, description="By default 0.1, or 0.5 for walk-forward")
    holdout: SplitBoundary = 0.1
    embargo: Duration | None = Field(None, description="By default, the longest horizon")
    folds: int | None = Field(None, ge=1, le=500)
    period: Literal["week", "month", "quarter", "year"] | None = None
    window: Annotated[Duration, Field(gt=timedelta(0))] | None = None
    held_out: Names = Field((), description="Symbols that are scored and never trained on")

    @property
    def validation_start(self) -> float | datetime:
        default = 0.5 if self.scheme == "walk-forward" else 0.1
        return default if self.validation is None else self.validation

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if not self.stop or not self.validation_start:
            raise ValueError(f"`stop` and `validation` must be above 0, got {self.stop} and {self.validation_start}")
        if sum(fraction for fraction in (self.validation_start, self.holdout) if isinstance(fraction, float)) >= 1:
            raise ValueError(
                f"`validation` ({self.validation_start}) and `holdout` ({self.holdout}) leave nothing to train on"
            )
        if self.scheme != "walk-forward" and (self.period or self.window):
            raise ValueError(f"`period` and `window` require `scheme: walk-forward`, got `scheme: {self.scheme}`")
        if self.scheme != "walk-forward" and self.folds:
            raise ValueError(f"`folds` requires `scheme: walk-forward`, got `scheme: {self.scheme}`")
        if self.folds and self.period:
            raise ValueError(
                f"set `folds` or `period`, not both: got `folds: {self.folds}` and `period: {self.period}`"
            )
        if self.scheme == "walk-forward" and isinstance(self.stop, datetime):
            raise ValueError(f"`stop` must be a fraction, since each walk-forward fold has its own, got {self.stop}")
        return self

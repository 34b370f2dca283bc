"""Hyperparameters of the quantile head: its distribution family, inputs and loss weights."""

from typing import Literal, Self

from pydantic import Field, model_validator

from purgeline.ml.training.config import TrainingConfig


class HeadParams(TrainingConfig):
    family: Literal["residual", "location-scale", "gaps", "mixture", "plain"] = "location-scale"
    base: Literal["marginal", "vol-table"] = "marginal"
    scaling: Literal["raw", "volatility"] = Field("raw", description="What the target is divided by in training")
    volatility: str = Field("volatility_96", description="The log volatility that the table and the scaling read")

    features: bool = True
    funding: bool = False
    tokens: bool = False
    statistics: bool = Field(False, description="The mean and spread that the backbone removed from each window")
    readout: Literal["mean", "max", "std", "recency", "attention"] = "mean"
    place: Literal["device", "ram", "disk"] | None = Field(
        None, description="Where attention's tokens are held; by default chosen by size"
    )

    pinball: float = Field(1, gt=0)
    shrinkage: float = Field(0, ge=0)
    calibration: float = Field(0, ge=0)
    direction: float = Field(0, ge=0)
    distillation: float = Field(0, ge=0)

    width: int = Field(64, ge=1)
    members: int = Field(1, ge=1, le=64, description="Ensemble size: networks with different initializations, averaged")
    half_life: float | None = Field(None, gt=0, description="Half-life of the sample weights, in days")

    @model_validator(mode="after")
    def _validate_inputs(self) -> Self:
        if not (self.features or self.funding or self.tokens or self.statistics):
            raise ValueError("enable at least one of `features`, `funding`, `tokens` and `statistics`")
        return self

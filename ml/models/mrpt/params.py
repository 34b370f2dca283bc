"""Hyperparameters and size presets of the path networks."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from pydantic import Field, model_validator

from purgeline.ml.training.config import TrainingConfig


@dataclass(frozen=True)
class TransformerShape:
    """A transformer's size. `hidden` is the width inside a feed-forward block."""

    width: int
    layers: int
    heads: int
    hidden: int
    decoder_layers: int = 0
    dropout: float = 0

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"`width` ({self.width}) must be a multiple of `heads` ({self.heads})")


# The patch size of each branch, in buckets per token.
PATCH_SIZES = {"fine": 5, "medium": 3, "coarse": 2}
PRESETS = {
    "tiny": TransformerShape(64, 2, 4, 128, 1),
    "small": TransformerShape(192, 4, 6, 768, 2),
    "spec": TransformerShape(256, 6, 8, 1024, 2),
    "base": TransformerShape(384, 8, 8, 1536, 2),
}


class PathNetworkParams(TrainingConfig):
    parent: str | None = Field(
        None, description="The model whose distribution it corrects; by default the trailing scale"
    )
    head: Literal["student-t", "gaussian", "quantile"] = "student-t"
    summaries: bool = Field(True, description="Also reads moving and time-of-day averages of its windows")
    half_life: float | None = Field(None, gt=0, description="Half-life of the sample weights, in days")
    most_rows: int | None = Field(None, ge=64, description="Train on a sample of the fit rows, drawn by their weight")
    dropout: float = Field(0, ge=0, lt=1)
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="Precision of the network's body during training"
    )
    compile: bool | None = Field(None, description="By default, only long fits on CUDA are compiled")

    epochs: int = Field(10, ge=1)
    patience: int = Field(3, ge=1)
    batch_size: int = Field(128, ge=1)
    learning_rate: float = Field(1e-3, gt=0)
    averaging: float = Field(0.1, ge=0, le=1)


class MrptParams(PathNetworkParams):
    preset: Literal["tiny", "small", "spec", "base"] = "tiny"
    width: int | None = Field(None, ge=2, description="This and the next four override the preset")
    layers: int | None = Field(None, ge=1)
    heads: int | None = Field(None, ge=1)
    hidden: int | None = Field(None, ge=1)
    decoder_layers: int | None = Field(None, ge=1)
    fusion: Literal["shared", "cross"] = "shared"
    regime: Literal["mlp", "codebook", "none"] = "mlp"
    minute_only: bool = Field(False, description="Reads only the finest branch, widened to the same parameter count")
    identity: bool = Field(False, description="Learns an embedding for each symbol")

    @property
    def shape(self) -> TransformerShape:
        preset = PRESETS[self.preset]
        return replace(preset, **{name: value for name in vars(preset) if (value := getattr(self, name)) is not None})

    @model_validator(mode="after")
    def _validate_shape(self) -> Self:
        _ = self.shape
        return self


class TcnParams(PathNetworkParams):
    width: int = Field(32, ge=1)


class PathMlpParams(PathNetworkParams):
    width: int = Field(64, ge=1)
    layers: int = Field(2, ge=1)


class ITransformerParams(PathMlpParams):
    heads: int = Field(4, ge=1)

    @property
    def shape(self) -> TransformerShape:
        return TransformerShape(self.width, self.layers, self.heads, 2 * self.width, dropout=self.dropout)

    @model_validator(mode="after")
    def _validate_shape(self) -> Self:
        _ = self.shape
        return self

"""The schema of a Chronos checkpoint's config.json, with the defaults of the reference implementation."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError, model_validator

from purgeline.ml.errors import ModelError


class ChronosSeriesConfig(BaseModel, frozen=True):
    context_length: int
    input_patch_size: int
    input_patch_stride: int
    quantiles: tuple[float, ...]
    use_reg_token: bool = False
    use_arcsinh: bool = False
    max_output_patches: int = 1
    time_encoding_scale: int | None = None

    @model_validator(mode="after")
    def _check_patch_stride(self) -> Self:
        if self.input_patch_stride != self.input_patch_size:
            raise ValueError(
                f"input_patch_stride ({self.input_patch_stride}) must equal input_patch_size ({self.input_patch_size})"
            )
        return self


class ChronosConfig(BaseModel, frozen=True):
    chronos_config: ChronosSeriesConfig
    d_model: int
    num_heads: int
    num_layers: int
    num_decoder_layers: int | None = None
    feed_forward_proj: Literal["relu"] = "relu"
    layer_norm_epsilon: float = 1e-6
    relative_attention_max_distance: int = 128
    decoder_start_token_id: int = 0
    rope_theta: float = 10_000


def read_chronos_config(model_directory: Path) -> ChronosConfig:
    """Parse config.json in `model_directory`. Raises `ModelError` if it is not a supported Chronos configuration."""
    try:
        return ChronosConfig.model_validate_json((model_directory / "config.json").read_bytes())
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"]))
        raise ModelError(
            f"The backbone's config.json is not a supported Chronos configuration. {field_path}: {first_error['msg']}."
        ) from None

"""TimesFM 2.5 (Google), loaded through `transformers`."""

from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from purgeline.ml.backbones.backbone import Backbone
from purgeline.ml.errors import ModelError
from purgeline.ml.hardware import Precision

if TYPE_CHECKING:
    from torch import Tensor


class TimesFm(Backbone):
    """TimesFM does not accept gaps, so missing points are removed and the remaining points are concatenated."""

    behavior_id = "99c36f424b444c8c2c98699be715482b"
    pretrained_until = date(2025, 9, 15)
    is_multivariate = False

    def __init__(self, model_directory: Path, device: str, precision: Precision) -> None:
        import torch

        try:
            from transformers import TimesFm2_5ModelForPrediction
        except ImportError as error:
            raise ModelError(
                "TimesFM needs transformers. In Purgeline's source directory, run: pip install '.[timesfm]'."
            ) from error
        from transformers.utils.logging import disable_progress_bar

        super().__init__(model_directory, device, precision)
        disable_progress_bar()
        self.model = (
            TimesFm2_5ModelForPrediction.from_pretrained(model_directory, use_safetensors=True).eval().to(device)
        )
        self.width = self.model.config.hidden_size
        self.patch_size = self.model.config.patch_length
        self.levels = tuple(self.model.config.quantiles)
        # Only linear layers are cast: the scaler and norms stay in float32, and autocast has no weights to convert.
        for layer in self.model.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.to(getattr(torch, precision))

    def encode(self, batch: "Tensor") -> tuple["Tensor", "Tensor"]:
        output = self._run_model(batch[:, 0])
        return output.last_hidden_state, output.full_predictions[:, 0, 1:]

    def forecast_batch(self, batch: "Tensor", step_count: int) -> "Tensor":
        quantiles: Tensor = self._run_model(batch).full_predictions[..., 1:]
        return quantiles

    def _run_model(self, batch: "Tensor") -> Any:
        """Run the model on `batch`. In its predictions, the first channel is the mean and the rest are quantiles."""
        import torch

        series = [window[~window.isnan()] if window.isfinite().any() else window.nan_to_num() for window in batch]
        with torch.autocast(self.device, torch.bfloat16, enabled=self.precision == "bfloat16"):
            # The model would decide on truncation at zero for the whole batch, which makes rows depend on each other.
            return self.model(
                series,
                forecast_context_len=batch.shape[1] // self.patch_size * self.patch_size,
                truncate_negative=False,
            )

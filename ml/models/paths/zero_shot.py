"""Zero-shot path forecasts of a pretrained backbone."""

from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import Field
from scipy.special import ndtri

from purgeline.ml.backbones.backbone import Backbone
from purgeline.ml.backbones.chronos import Chronos2, ChronosBolt
from purgeline.ml.backbones.hub import BackboneHub
from purgeline.ml.backbones.registry import detect_backbone_class
from purgeline.ml.backbones.timesfm import TimesFm
from purgeline.ml.distributions.steps import STEP_LEVELS, Steps
from purgeline.ml.errors import ModelError
from purgeline.ml.hardware import choose_device
from purgeline.ml.models.contract import Examples, Forecast, Inputs, Model, Needs, Params
from purgeline.ml.models.paths.inputs import PATH_LABEL_KINDS, SCALE_FEATURE, get_origin_scale
from purgeline.ml.models.quantile.zero_shot import interpolate_quantile_levels

# A multiple of every backbone's patch size.
_CONTEXT_LENGTH = 384
_MIN_NONZERO_RETURNS = 20
_FORECASTING_BACKBONES = (ChronosBolt, Chronos2, TimesFm)
_PIN_FILE_NAME = "backbone.json"


class ZeroShotParams(Params):
    backbone: str = Field("amazon/chronos-bolt-tiny", description="A name on the model hub, or a directory")


class _BackbonePin(Params):
    revision: str
    steps: int


class ZeroShotPath(Model):
    """The quantiles that Chronos or TimesFM gives for each step, from the last 384 returns, with no training.

    Fitting only pins the revision. A window with under 20 nonzero returns gets a normal random walk.
    """

    type_id = "purgeline.ml.models.paths.zero_shot.ZeroShotPath"
    params_type = ZeroShotParams
    params: ZeroShotParams
    on_device = True

    def needs(self) -> Needs:
        return Needs(
            learns=False,
            features=(SCALE_FEATURE,),
            kinds=PATH_LABEL_KINDS,
            sequences=("fine",),
            backbones=(self.params.backbone,),
        )

    def fit(self, fit: Examples, stop: Examples) -> None:
        name = self.params.backbone
        self._resolve_pinned_backbone(
            _BackbonePin(revision=self._hub.resolve_revision(name, self.revisions.get(name)), steps=fit.target.shape[1])
        )

    def predict(self, inputs: Inputs) -> Forecast:
        scale = get_origin_scale(inputs, self.task.bars_per_day)[:, None]
        windows = (inputs.sequences["fine"].windows("return", _CONTEXT_LENGTH) / scale).astype(np.float32)
        has_enough_returns = (np.abs(windows) > 0).sum(axis=1) >= _MIN_NONZERO_RETURNS
        backbone_quantiles = np.sort(self._backbone.forecast_windows(windows[has_enough_returns], self.pin.steps))
        knots = np.tile(ndtri(STEP_LEVELS), (len(inputs), self.pin.steps, 1))
        knots[has_enough_returns] = interpolate_quantile_levels(
            backbone_quantiles, np.array(self._backbone.levels), np.array(STEP_LEVELS)
        )
        knots *= scale[..., None]
        low, median, high = (knots[..., STEP_LEVELS.index(level)] for level in (0.1, 0.5, 0.9))
        spread = np.maximum((high - low) / (2 * ndtri(0.9)), scale / 1000)
        return Forecast(steps=Steps(median, spread, np.full_like(median, np.inf), knots))

    def save(self, folder: Path) -> None:
        (folder / _PIN_FILE_NAME).write_text(self.pin.model_dump_json(), encoding="utf-8")

    def load(self, folder: Path) -> None:
        pin = _BackbonePin.model_validate_json((folder / _PIN_FILE_NAME).read_bytes())
        name = self.params.backbone
        if self._hub.resolve_revision(name, pin.revision) != pin.revision:
            raise ModelError(f"The files in {name} have changed since the fit. Restore them, or run the study again.")
        self._resolve_pinned_backbone(pin)

    @property
    def _hub(self) -> BackboneHub:
        return self.hub or BackboneHub(Path.cwd())

    def _resolve_pinned_backbone(self, pin: _BackbonePin) -> None:
        self.pin = pin
        self._backbone_directory = self._hub.folder(self.params.backbone, pin.revision)
        backbone_type = detect_backbone_class(self._backbone_directory)
        if backbone_type not in _FORECASTING_BACKBONES:
            raise ModelError(f"{self.params.backbone} outputs no forecast. Choose a Chronos or TimesFM backbone.")
        self.pretrained_until = backbone_type.pretrained_until

    @cached_property
    def _backbone(self) -> Backbone:
        return detect_backbone_class(self._backbone_directory)(
            self._backbone_directory, choose_device(self.task.device), "float32"
        )

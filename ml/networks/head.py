"""The network of a quantile head: input layers, a small trunk, and a family that transforms the base quantiles."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from purgeline.ml.arrays import Floats
from purgeline.ml.hardware import get_fastest_precision
from purgeline.ml.models.quantile.head_params import HeadParams
from purgeline.ml.networks.dropout import FastDropout
from purgeline.ml.networks.families import FAMILIES
from purgeline.ml.networks.head_losses import LOSS_TERMS, HeadLossInputs
from purgeline.ml.networks.input_layers import AttentionPool, RegimeLookup, ScalingLayer
from purgeline.ml.training.network import Batch, TrainableNetwork

_TOKEN_WIDTH = 8
_TABULAR_INPUTS = ("features", "statistics")
# The rows of a batch share this many dropout masks, because one per row would cost more than the rest of a step.
_DROPOUT_MASK_COUNT = 32
_SCALING_CHUNK_ROWS = 256


class _TokenProjection(nn.Linear):
    """A linear layer that multiplies in the dtype of its input, which may be bfloat16, and returns float32."""

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self.weight.to(input.dtype)).float()


class _EnsembleMember(nn.Module):
    def __init__(
        self, params: HeadParams, column_count: int, token_value_count: int, horizon_count: int, median_weights: Tensor
    ) -> None:
        super().__init__()
        # A narrow bottleneck with heavy dropout keeps thousands of token values from dominating a dozen features.
        self.tokens = (
            nn.Sequential(
                FastDropout(0.5, _DROPOUT_MASK_COUNT), _TokenProjection(token_value_count, _TOKEN_WIDTH, bias=False)
            )
            if token_value_count
            else None
        )
        input_width = column_count + (_TOKEN_WIDTH if token_value_count else 0)
        width = params.width
        self.trunk = nn.Sequential(nn.Linear(input_width, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.family = FAMILIES[params.family](horizon_count, median_weights)
        self.head = nn.Linear(width + input_width, horizon_count * self.family.size)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, columns: list[Tensor], tokens: Tensor | None, base: Tensor) -> Tensor:
        if self.tokens is not None and tokens is not None:
            columns = [*columns, self.tokens(tokens) / tokens.shape[1] ** 0.5]
        inputs = torch.cat(columns, dim=-1)
        adjustment = self.head(torch.cat([self.trunk(inputs), inputs], dim=-1))
        quantiles: Tensor = self.family(adjustment.unflatten(1, (-1, self.family.size)), base)
        return quantiles


class HeadNetwork(TrainableNetwork):
    """Maps raw inputs to the ensemble's mean quantiles (rows, horizons, levels), in the unit of the target.

    A batch holds any of `features` (rows, names), `statistics` (rows, 2 x scales), `volatility` (rows,) and `tokens`.
    Tokens are pooled (rows, scales x width) or, for attention pooling, (rows, scales, patches, width). `state` is the
    fitted state of a `QuantileHead`.
    """

    levels: Tensor
    unit: Tensor
    marginal: Tensor
    median_weights: Tensor

    def __init__(self, params: HeadParams, state: Mapping[str, Floats], levels: tuple[float, ...]) -> None:
        super().__init__()
        buffers = {
            "levels": levels,
            "unit": state["unit"],
            "marginal": state["marginal"],
            "median_weights": state.get("median_weights", np.eye(len(levels))[len(levels) // 2]),
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)
        sizes = {
            name: state[f"{name}_scaler"].shape[1] for name in (*_TABULAR_INPUTS, "tokens") if f"{name}_scaler" in state
        }
        self.scalers = nn.ModuleDict({name: ScalingLayer(state[f"{name}_scaler"]) for name in sizes})
        self.pool = AttentionPool(*map(int, state["token_shape"])) if "token_shape" in state else None
        self.table = RegimeLookup(state["edges"], state["table"]) if "table" in state else None
        self.volatility = ScalingLayer(state["volatility_scaler"]) if "volatility_scaler" in state else None
        token_value_count = sizes.pop("tokens", 0)
        self.members = nn.ModuleList(
            _EnsembleMember(params, sum(sizes.values()), token_value_count, len(self.marginal), self.median_weights)
            for _ in range(params.members)
        )
        self.weights = {name: weight for name in LOSS_TERMS if (weight := getattr(params, name))}

    def forward(self, batch: Batch) -> Tensor:
        return self._predict_members(batch)[0].mean(0) * (self.unit * self._compute_target_scale(batch)).unsqueeze(-1)

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the weighted loss terms on `batch`, computed for each member independently.

        In evaluation mode, as on the `stop` rows, return only the pinball loss of the ensemble mean.
        """
        quantiles, base = self._predict_members(batch)
        scale = self._compute_target_scale(batch)
        target = batch["target"] / self.unit
        weight = batch["weight"]
        if not self.training:
            forecast = quantiles.mean(0, keepdim=True) * scale.unsqueeze(-1)
            return LOSS_TERMS["pinball"](
                HeadLossInputs(forecast, base, target, self.levels, self.median_weights, weight)
            )
        realized = batch["realized"] - scale.log() if "realized" in batch else None
        loss_inputs = HeadLossInputs(
            quantiles, base, target / scale, self.levels, self.median_weights, weight, realized
        )
        return torch.stack(
            [term_weight * LOSS_TERMS[name](loss_inputs) for name, term_weight in self.weights.items()]
        ).sum()

    def preprocess_rows(self, rows: Batch) -> Batch:
        """Scale the pooled tokens in `rows` once, and keep them in a 16-bit dtype."""
        if self.pool or "tokens" not in rows:
            return rows
        raw_tokens = rows["tokens"]
        has_native_bfloat16 = get_fastest_precision(raw_tokens.device.type) == "bfloat16"
        scaled = torch.empty_like(raw_tokens, dtype=torch.bfloat16 if has_native_bfloat16 else torch.float16)
        for chunk, values in zip(scaled.split(_SCALING_CHUNK_ROWS), raw_tokens.split(_SCALING_CHUNK_ROWS), strict=True):
            chunk.copy_(self.scalers["tokens"](values))
        return {name: values for name, values in rows.items() if name != "tokens"} | {"scaled": scaled}

    def _predict_members(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the quantiles (members, rows, horizons, levels) and their base, in normalised target units."""
        columns = [self.scalers[name](batch[name]) for name in _TABULAR_INPUTS if name in self.scalers]
        tokens = None
        if "scaled" in batch:
            tokens = batch["scaled"].float() if batch["scaled"].dtype == torch.float16 else batch["scaled"]
        elif "tokens" in self.scalers:
            tokens = self.scalers["tokens"](self.pool(batch["tokens"]) if self.pool else batch["tokens"])
        base = self.table(batch["volatility"]) if self.table else self.marginal.unsqueeze(0)
        return torch.stack([member(columns, tokens, base) for member in self.members]), base

    def _compute_target_scale(self, batch: Batch) -> Tensor:
        """Return trailing volatility over its training median (rows, 1), or ones (1, 1) if the target is unscaled."""
        if self.volatility is None:
            return self.unit.new_ones(1, 1)
        scale: Tensor = self.volatility(batch["volatility"][:, None]).exp()
        return scale

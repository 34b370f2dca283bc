"""The Moirai-MoE encoder (Liu et al., 2024), implemented as functions of its weights."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, rms_norm, scaled_dot_product_attention, silu

_HEAD_SIZE = 64
_ROTARY_SIZE = 32
_ROTARY_BASE = 10_000
_EXPERTS_PER_TOKEN = 2
_EPSILON = 1e-5


class MoiraiEncoder:
    """`weights` contain one input projection per patch size, and `projection_index` selects that of `patch_size`."""

    def __init__(self, weights: Mapping[str, Tensor], projection_index: int, patch_size: int) -> None:
        self.weights = weights
        self.projection_index = projection_index
        self.patch_size = patch_size

    def __call__(self, windows: Tensor) -> Tensor:
        """Encode `windows` (batch, variates, points), NaN where missing, to (batch, variates, patches, width)."""
        patches = _standardize_windows(windows).unflatten(-1, (-1, self.patch_size))
        variate_count, patch_count = patches.shape[1:3]
        position = torch.arange(variate_count * patch_count, device=windows.device)
        time = position % patch_count
        variate = position // patch_count
        patches = patches.flatten(1, 2)
        hidden = self._apply_input_projection(
            "feat_proj", silu(self._apply_input_projection("in_proj", patches))
        ) + self._apply_input_projection("res_proj", patches)
        for layer_index, centroids in enumerate(self.weights["encoder.centroid"]):
            layer = f"encoder.layers.{layer_index}"
            hidden = hidden + self._apply_attention(
                f"{layer}.self_attn", self._apply_rms_norm(f"{layer}.norm1", hidden), time, variate
            )
            hidden = hidden + self._route_to_experts(
                f"{layer}.ffn", self._apply_rms_norm(f"{layer}.norm2", hidden), centroids
            )
        return self._apply_rms_norm("encoder.norm", hidden).view(len(hidden), variate_count, patch_count, -1)

    def _apply_input_projection(self, name: str, values: Tensor) -> Tensor:
        weight, bias = (self.weights[f"{name}.{part}"][self.projection_index] for part in ("weight", "bias"))
        return linear(values, weight[:, : values.shape[-1]], bias)

    def _apply_linear(self, name: str, values: Tensor) -> Tensor:
        return linear(values, self.weights[f"{name}.weight"])

    def _apply_rms_norm(self, name: str, values: Tensor) -> Tensor:
        return rms_norm(values, values.shape[-1:], self.weights[f"{name}.weight"], _EPSILON)

    def _apply_attention(self, name: str, hidden: Tensor, time: Tensor, variate: Tensor) -> Tensor:
        """Apply causal attention, with one learned bias for keys of the same variate and another for all others."""
        query, key, value = (
            self._apply_linear(f"{name}.{part}_proj", hidden).unflatten(-1, (-1, _HEAD_SIZE)).transpose(1, 2)
            for part in "qkv"
        )
        query = _apply_rotary_embedding(self._apply_rms_norm(f"{name}.q_norm", query), time)
        key = _apply_rotary_embedding(self._apply_rms_norm(f"{name}.k_norm", key), time)
        bias = self.weights[f"{name}.var_attn_bias.emb.weight"][(variate[:, None] == variate).long()].permute(2, 0, 1)
        attended = scaled_dot_product_attention(query, key, value, bias.masked_fill(time[:, None] < time, -torch.inf))
        return self._apply_linear(f"{name}.out_proj", attended.transpose(1, 2).flatten(2))

    def _route_to_experts(self, name: str, hidden: Tensor, centroids: Tensor) -> Tensor:
        """Route each token of `hidden` to the experts with the farthest `centroids`, as the released code does."""
        tokens = hidden.flatten(0, 1)
        distances, selected_experts = torch.cdist(tokens, centroids).topk(_EXPERTS_PER_TOKEN)
        gate_weights = distances.softmax(-1)
        mixed = torch.zeros_like(tokens)
        # An expert's row count depends on the rest of the batch. Fixed-size chunks keep each token's result bitwise
        # independent of it.
        chunk_size = 64 if tokens.is_cpu else 1024
        for expert in selected_experts.unique().tolist():
            rows, rank = torch.where(selected_experts == expert)
            chunks = pad(tokens[rows], (0, 0, 0, -len(rows) % chunk_size)).split(chunk_size)
            outputs = torch.cat([self._apply_expert(f"{name}.experts.{expert}", chunk) for chunk in chunks])
            mixed[rows] += gate_weights[rows, rank, None] * outputs[: len(rows)]
        return mixed.view_as(hidden)

    def _apply_expert(self, name: str, tokens: Tensor) -> Tensor:
        gated = silu(self._apply_linear(f"{name}.fc_gate", tokens)) * self._apply_linear(f"{name}.fc1", tokens)
        return self._apply_linear(f"{name}.fc2", gated)


def _standardize_windows(windows: Tensor) -> Tensor:
    """Standardise each variate by the mean and sample variance of its observed points. Missing points are raw zeros."""
    is_observed = ~windows.isnan()
    values = windows.nan_to_num()
    observed_count = is_observed.sum(-1, keepdim=True)
    centred = values - values.sum(-1, keepdim=True) / observed_count.clamp(min=1)
    variance = (centred * is_observed).square().sum(-1, keepdim=True) / (observed_count - 1).clamp(min=1)
    return centred / (variance + _EPSILON).sqrt()


def _apply_rotary_embedding(heads: Tensor, time: Tensor) -> Tensor:
    """Apply rotary position embeddings to the first half of each of `heads`, rotating adjacent pairs."""
    angle = time[:, None] * _ROTARY_BASE ** -(torch.arange(0, _ROTARY_SIZE, 2, device=time.device) / _ROTARY_SIZE)
    even = heads[..., 0:_ROTARY_SIZE:2]
    odd = heads[..., 1:_ROTARY_SIZE:2]
    pairs = torch.stack([even * angle.cos() - odd * angle.sin(), odd * angle.cos() + even * angle.sin()], dim=-1)
    return torch.cat([pairs.flatten(-2), heads[..., _ROTARY_SIZE:]], dim=-1)

"""Chronos-Bolt and Chronos-2 (Ansari et al., 2024 and 2025), for inference from their published weights."""

import math
from abc import ABC, abstractmethod
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from purgeline.ml.backbones.chronos_config import ChronosConfig
from purgeline.ml.backbones.t5 import ResidualProjection, T5Attention, T5FeedForward, T5Weights

# This value masks as completely as the lowest float32, and stays finite in bfloat16.
_MASK_BIAS = -1e30
_CONSTANT_WINDOW_SCALE = 1e-5
# The index of the learned embedding that is appended after a window's patches.
_REGISTER_TOKEN_ID = 1


class ChronosNetwork(ABC):
    """Instance normalisation, patching and output decoding, shared by both Chronos architectures."""

    def __init__(self, config: ChronosConfig, weights: T5Weights) -> None:
        self.config = config
        self.series_config = config.chronos_config
        self.weights = weights
        self.input_projection, self.output_projection = (
            ResidualProjection(weights / f"{end}_patch_embedding") for end in ("input", "output")
        )
        self.register = weights["shared.weight"][
            _REGISTER_TOKEN_ID : _REGISTER_TOKEN_ID + self.series_config.use_reg_token
        ]

    def __call__(self, windows: Tensor, step_count: int) -> tuple[Tensor, Tensor]:
        """Return the first variate's tokens and quantiles (windows, step_count, levels).

        `windows` is (windows, variates, points), with NaN for missing values.
        """
        windows = windows[..., -self.series_config.context_length :]
        windows = pad(windows, (-windows.shape[-1] % self.series_config.input_patch_size, 0), value=torch.nan)
        location = windows.nanmean(-1, keepdim=True).nan_to_num()
        scale = (windows - location).square().nanmean(-1, keepdim=True).sqrt().nan_to_num(1)
        scale = scale.masked_fill(scale == 0, _CONSTANT_WINDOW_SCALE)
        standardized = (windows - location) / scale
        is_observed = ~windows.isnan()
        values = (standardized.asinh() if self.series_config.use_arcsinh else standardized).masked_fill(~is_observed, 0)
        values, is_observed = (
            part.unflatten(-1, (-1, self.series_config.input_patch_size)) for part in (values, is_observed)
        )
        tokens, future = self.run_transformer(
            torch.cat([values, is_observed], -1), torch.where(is_observed.any(-1), 0, _MASK_BIAS), step_count
        )
        quantiles = (
            self.output_projection(future)
            .unflatten(-1, (len(self.series_config.quantiles), -1))
            .mT.flatten(1, 2)[:, :step_count]
        )
        quantiles = quantiles.sinh() if self.series_config.use_arcsinh else quantiles
        return tokens[:, : values.shape[2]], quantiles * scale[:, :1] + location[:, :1]

    @abstractmethod
    def run_transformer(self, patches: Tensor, bias: Tensor, step_count: int) -> tuple[Tensor, Tensor]:
        """Return the first variate's tokens, and its future tokens (windows, output patches, width).

        `patches` (windows, variates, patches, 2 x patch size) holds the values followed by the observation mask. `bias`
        masks the empty patches.
        """

    def _get_layer_weights(self, stack: str, block_count: int, sublayer_count: int) -> list[list[T5Weights]]:
        return [
            [self.weights / f"{stack}.block.{block}.layer.{sublayer}" for sublayer in range(sublayer_count)]
            for block in range(block_count)
        ]

    def _apply_final_norm(self, stack: str, tokens: Tensor) -> Tensor:
        return self.weights.normalize_tokens(tokens).mul_(self.weights[f"{stack}.final_layer_norm.weight"])


class BoltNetwork(ChronosNetwork):
    """A T5 encoder-decoder whose decoder runs for one step."""

    def __init__(self, config: ChronosConfig, weights: T5Weights) -> None:
        super().__init__(config, weights)
        self.encoder = [
            (T5Attention(self_attention, "SelfAttention"), T5FeedForward(feed_forward, "DenseReluDense"))
            for self_attention, feed_forward in self._get_layer_weights("encoder", config.num_layers, 2)
        ]
        self.decoder = [
            (
                T5Attention(self_attention, "SelfAttention"),
                T5Attention(cross_attention, "EncDecAttention"),
                T5FeedForward(feed_forward, "DenseReluDense"),
            )
            for self_attention, cross_attention, feed_forward in self._get_layer_weights(
                "decoder", config.num_decoder_layers or config.num_layers, 3
            )
        ]

    def run_transformer(self, patches: Tensor, bias: Tensor, step_count: int) -> tuple[Tensor, Tensor]:
        tokens, bias = _append_tokens(self.input_projection(patches[:, 0]), bias[:, 0], self.register)
        attention_bias = (bias[:, None, None] + self._compute_position_bias(tokens.shape[1])).to(self.weights.dtype)
        for attention, feed_forward in self.encoder:
            tokens += attention.apply_self_attention(tokens, attention_bias)
            tokens += feed_forward(tokens)
        tokens = self._apply_final_norm("encoder", tokens)
        memory = tokens.to(self.weights.dtype)
        future = self.weights["shared.weight"][self.config.decoder_start_token_id].repeat(len(tokens), 1)
        for self_attention, cross_attention, feed_forward in self.decoder:
            future += self_attention.apply_single_key_attention(future)
            future += cross_attention.apply_cross_attention(future, memory, bias[:, None])
            future += feed_forward(future)
        return tokens, self._apply_final_norm("decoder", future)[:, None]

    def _compute_position_bias(self, token_count: int) -> Tensor:
        """Return T5's relative position bias (heads, token_count, token_count).

        In each direction, short distances have one bucket each, and long distances have logarithmic buckets.
        """
        bias_table = self.weights["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
        exact_bucket_count = len(bias_table) // 4
        position = torch.arange(token_count, device=bias_table.device)
        offset = position - position[:, None]
        log_distance = (offset.abs().clamp(min=exact_bucket_count) / exact_bucket_count).log() / math.log(
            self.config.relative_attention_max_distance / exact_bucket_count
        )
        bucket = offset.abs().clamp(max=exact_bucket_count) + (log_distance * exact_bucket_count).long().clamp(
            max=exact_bucket_count - 1
        )
        return bias_table[bucket + 2 * exact_bucket_count * (offset > 0)].permute(2, 0, 1)


class Chronos2Network(ChronosNetwork):
    """An encoder that applies attention along time, then across the variates of a window.

    The reference implementation applies group attention across the whole batch, and separates windows with a mask. If a
    patch is missing in all variates of a window, every key is masked equally, so the softmax averages over the other
    windows in the batch. In a chronological export, that leaks future data. Here other windows are never keys.
    """

    def __init__(self, config: ChronosConfig, weights: T5Weights) -> None:
        super().__init__(config, weights)
        self.encoder = [
            (
                T5Attention(time_attention, "self_attention"),
                T5Attention(group_attention, "self_attention"),
                T5FeedForward(feed_forward, "mlp"),
            )
            for time_attention, group_attention, feed_forward in self._get_layer_weights(
                "encoder", config.num_layers, 3
            )
        ]

    def run_transformer(self, patches: Tensor, bias: Tensor, step_count: int) -> tuple[Tensor, Tensor]:
        window_count, variate_count, patch_count, _ = patches.shape
        patch_size = self.series_config.input_patch_size
        output_patch_count = min(-(-step_count // patch_size), self.series_config.max_output_patches)
        time_encoding = torch.arange(
            -patch_count * patch_size, output_patch_count * patch_size, device=patches.device
        ).view(-1, patch_size)
        time_encoding = time_encoding / (self.series_config.time_encoding_scale or self.series_config.context_length)
        past_tokens = self.input_projection(
            torch.cat([time_encoding[:patch_count].expand(window_count, variate_count, -1, -1), patches], -1).flatten(
                0, 1
            )
        )
        future_tokens = self.input_projection(pad(time_encoding[patch_count:], (0, 2 * patch_size)))
        tokens, bias = _append_tokens(past_tokens, bias.flatten(0, 1), torch.cat([self.register, future_tokens]))
        rotate = partial(_apply_rotary_embedding, *self._compute_rotary_factors(tokens.shape[1]))
        for time_attention, group_attention, feed_forward in self.encoder:
            tokens += time_attention.apply_self_attention(tokens, bias[:, None, None], rotate)
            if variate_count == 1:
                tokens += group_attention.apply_single_key_attention(tokens)
            else:
                mixed = group_attention.apply_self_attention(
                    _swap_variate_and_token_axes(tokens, window_count),
                    _swap_variate_and_token_axes(bias, window_count)[:, None, None],
                )
                tokens += _swap_variate_and_token_axes(mixed, window_count)
            tokens += feed_forward(tokens)
        tokens = self._apply_final_norm("encoder", tokens[::variate_count])
        return tokens, tokens[:, -output_patch_count:]

    def _compute_rotary_factors(self, token_count: int) -> tuple[Tensor, Tensor]:
        """Return the rotary cosine and sine factors (token_count, head size), for each value and its paired value."""
        half_head_size = len(self.encoder[0][0].query) // self.config.num_heads // 2
        position, pair = (torch.arange(size, device=self.register.device) for size in (token_count, half_head_size))
        angles = position[:, None] * self.config.rope_theta ** -(pair / half_head_size)
        cosine = angles.cos().repeat(1, 2)
        sine = torch.cat([-angles.sin(), angles.sin()], -1)
        return cosine.to(self.weights.dtype), sine.to(self.weights.dtype)


def _append_tokens(tokens: Tensor, bias: Tensor, extra_tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Append `extra_tokens` (count, width) to every row of `tokens`, and extend `bias` to leave them unmasked."""
    return torch.cat([tokens, extra_tokens.expand(len(tokens), -1, -1)], 1), pad(bias, (0, len(extra_tokens)))


def _swap_variate_and_token_axes(values: Tensor, window_count: int) -> Tensor:
    """Reshape `values` from (windows x variates, tokens, ...) to (windows x tokens, variates, ...), or back."""
    return torch.unflatten(values, 0, (window_count, -1)).transpose(1, 2).flatten(0, 1)


def _apply_rotary_embedding(cosine: Tensor, sine: Tensor, heads: Tensor) -> Tensor:
    """Rotate `heads`, pairing each value in the first half of a head with its counterpart in the second half."""
    return torch.addcmul(heads * cosine, heads.roll(heads.shape[-1] // 2, -1), sine)

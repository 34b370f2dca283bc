"""The frozen T5 layers of both Chronos networks: pre-norm, without biases or scaled attention scores.

Terms that depend only on the weights are computed once. Tokens are float32 (..., tokens, width), and each layer returns
its residual update.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import linear

from purgeline.ml.errors import ModelError
from purgeline.ml.networks.attention import compute_attention


@dataclass(frozen=True)
class T5Weights:
    """A view of a checkpoint's float32 `tensors` under `prefix`. Matrix products are computed in `dtype`."""

    tensors: Mapping[str, Tensor]
    dtype: torch.dtype
    head_count: int
    epsilon: float
    prefix: str = ""

    def __truediv__(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __getitem__(self, name: str) -> Tensor:
        if self.prefix + name not in self.tensors:
            raise ModelError(f"The backbone's weights have no `{self.prefix}{name}`, which its config.json requires.")
        return self.tensors[self.prefix + name]

    def normalize_tokens(self, tokens: Tensor) -> Tensor:
        """Scale `tokens` to a root mean square of 1. The layer that consumes the result applies the norm's gain."""
        squares = torch.linalg.vector_norm(tokens, dim=-1, keepdim=True).square_()
        normalized: Tensor = tokens * squares.div_(tokens.shape[-1]).add_(self.epsilon).rsqrt_()
        return normalized


class PackedLinear:
    """A linear layer. On a CPU its weight is prepacked for oneDNN, which also fuses the optional ReLU."""

    def __init__(self, weight: Tensor, dtype: torch.dtype, bias: Tensor | None = None, relu: bool = False) -> None:
        self.weight = weight.to(dtype)
        self.bias = None if bias is None else bias.to(dtype)
        self.relu = relu
        is_packable = weight.is_cpu and torch.backends.mkldnn.is_available()
        if is_packable and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()):
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight)

    def __call__(self, values: Tensor) -> Tensor:
        values = values.to(self.weight.dtype)
        if self.weight.is_mkldnn:
            activation = "relu" if self.relu else "none"
            product: Tensor = torch.ops.mkldnn._linear_pointwise(values, self.weight, self.bias, activation, [], "")
            return product
        product = linear(values, self.weight, self.bias)
        return product.relu_() if self.relu else product


class ResidualProjection:
    """A patch input or output projection: a one-hidden-layer MLP plus a linear residual branch."""

    def __init__(self, weights: T5Weights) -> None:
        self.hidden, self.output, self.residual = (
            PackedLinear(
                weights[f"{name}_layer.weight"], weights.dtype, weights[f"{name}_layer.bias"], name == "hidden"
            )
            for name in ("hidden", "output", "residual")
        )

    def __call__(self, values: Tensor) -> Tensor:
        return self.output(self.hidden(values)).float().add_(self.residual(values))


class T5FeedForward:
    """A pre-norm ReLU feed-forward block, with the norm's gain folded into the first weight."""

    def __init__(self, layer: T5Weights, name: str) -> None:
        self.normalize = layer.normalize_tokens
        self.up_projection = PackedLinear(
            layer[f"{name}.wi.weight"] * layer["layer_norm.weight"], layer.dtype, relu=True
        )
        self.down_projection = PackedLinear(layer[f"{name}.wo.weight"], layer.dtype)

    def __call__(self, tokens: Tensor) -> Tensor:
        return self.down_projection(self.up_projection(self.normalize(tokens)))


class T5Attention:
    """Multi-head attention. Each variant prepares its fused weights on first use."""

    def __init__(self, layer: T5Weights, name: str) -> None:
        self.layer = layer
        self.gain = layer["layer_norm.weight"]
        self.query, self.key, self.value, self.output = (layer[f"{name}.{part}.weight"] for part in "qkvo")

    def apply_self_attention(
        self, tokens: Tensor, bias: Tensor, rotate: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """Attend among `tokens`, adding `bias` to the scores (rows, heads, tokens, tokens).

        `rotate` applies position embeddings to the queries and keys.
        """
        qkv = (
            self._qkv_projection(self.layer.normalize_tokens(tokens))
            .unflatten(-1, (3, self.layer.head_count, -1))
            .permute(2, 0, 3, 1, 4)
        )
        query, key = rotate(qkv[:2]) if rotate else qkv[:2]
        return self._output_projection(compute_attention(query, key, qkv[2], bias, 1).transpose(1, 2).flatten(2))

    def apply_single_key_attention(self, tokens: Tensor) -> Tensor:
        """Attend with each of `tokens` as its own only key, which reduces to one matrix product."""
        return self._value_output_projection(self.layer.normalize_tokens(tokens))

    def apply_cross_attention(self, token: Tensor, memory: Tensor, bias: Tensor) -> Tensor:
        """Attend from `token` (rows, width) to `memory` (rows, tokens, width), with `bias` (rows, 1, tokens).

        The query is multiplied by the transposed key weights, so `memory` is never projected.
        """
        query_projection, keys, values = self._cross_attention_weights
        query = (
            query_projection(self.layer.normalize_tokens(token))
            .unflatten(-1, (self.layer.head_count, -1))
            .transpose(0, 1)
        )
        attention_weights = ((query @ keys).transpose(0, 1) @ memory.mT + bias).softmax(-1).to(memory.dtype)
        return self._output_projection(
            ((attention_weights @ memory).transpose(0, 1) @ values).transpose(0, 1).flatten(1)
        )

    @cached_property
    def _qkv_projection(self) -> PackedLinear:
        return PackedLinear(torch.cat([self.query, self.key, self.value]) * self.gain, self.layer.dtype)

    @cached_property
    def _value_output_projection(self) -> PackedLinear:
        return PackedLinear(self.output @ self.value * self.gain, self.layer.dtype)

    @cached_property
    def _cross_attention_weights(self) -> tuple[PackedLinear, Tensor, Tensor]:
        keys, values = (
            weight.unflatten(0, (self.layer.head_count, -1)).to(self.layer.dtype) for weight in (self.key, self.value)
        )
        return PackedLinear(self.query * self.gain, self.layer.dtype), keys, values.mT.contiguous()

    @cached_property
    def _output_projection(self) -> PackedLinear:
        return PackedLinear(self.output, self.layer.dtype)

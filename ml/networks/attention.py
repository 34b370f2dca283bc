"""Scaled dot-product attention, using the fastest kernel for the device and dtype."""

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

# The CPU softmax processes this many bfloat16 values per vector operation, and any remainder with scalar code.
_SIMD_LANES = 32


def compute_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """Return attention over `query`, `key` and `value` (rows, heads, tokens, head size).

    The scores are multiplied by `scale`, then `bias` is added. There is no attention dropout, which would disable the
    fused kernels.
    """
    bias = None if bias is None else bias.to(query.dtype)
    if not (query.is_cpu and query.dtype == torch.bfloat16):
        return scaled_dot_product_attention(query, key, value, bias, scale=scale)
    # On a CPU the fused kernel is slower in bfloat16 than in float32, and two plain matrix products are twice as fast
    # as either.
    key_count = key.shape[2]
    padding = -key_count % _SIMD_LANES
    key, value = (pad(part, (0, 0, 0, padding)) for part in (key, value))
    scores = (query if scale == 1 else query * scale) @ key.mT
    scores += pad(query.new_zeros(key_count) if bias is None else bias, (0, padding), value=-torch.inf)
    return scores.softmax(-1) @ value

"""Fast CPU dropout. PyTorch's own spends longer generating random numbers than a layer spends on its product."""

import torch
from torch import Tensor, nn

_BYTE_VALUES = 256


class FastDropout(nn.Dropout):
    """Dropout in which one 64-bit draw masks eight values, so on a CPU the rate is rounded to a multiple of 1/256.

    If `mask_count` is set, only that many row masks are drawn on a CPU, and the rows of a batch cycle through them.
    """

    def __init__(self, p: float, mask_count: int | None = None) -> None:
        super().__init__(p)
        self.mask_count = mask_count

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu):
            return super().forward(input)
        mask = self._draw_mask(input[: self.mask_count])
        if len(input) % len(mask):
            return input * mask[torch.arange(len(input)) % len(mask)]
        return (input.reshape(-1, *mask.shape) * mask).view(input.shape)

    def _draw_mask(self, template: Tensor) -> Tensor:
        keep_threshold = max(1, round(_BYTE_VALUES * (1 - self.p)))
        draws = torch.empty(-(-template.numel() // 8), dtype=torch.int64).random_(-(2**63), None)
        keep_mask = draws.view(torch.uint8)[: template.numel()].view(template.shape).le_(keep_threshold - 1)
        return keep_mask.to(template.dtype).mul_(_BYTE_VALUES / keep_threshold)

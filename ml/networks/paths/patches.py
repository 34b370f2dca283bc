"""Patch embedding: the conversion of a window of bars to tokens."""

import torch
from torch import Tensor, nn
from torch.nn.functional import glu

from purgeline.ml.models.mrpt.layout import BranchLayout
from purgeline.ml.networks.paths.preprocessing import NormalizedWindow
from purgeline.ml.networks.paths.transformer import MaskedTokens

# Bucket edges for a patch's time gap: the log of its longest elapsed time over the bucket length. The first bucket
# means no gap.
_GAP_EDGES = (0.1, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.5)
# An embedding of this magnitude distinguishes tokens from the first update on, without dominating their content.
MARKER_EMBEDDING_SCALE = 0.25


def create_embedding(*shape: int, std: float = 0.02) -> nn.Parameter:
    """Return a learnable tensor of `shape`, drawn from a normal distribution with standard deviation `std`."""
    return nn.Parameter(std * torch.randn(shape))


def compute_sinusoidal_encoding(distance: Tensor, width: int) -> Tensor:
    """Encode `distance` (positions,) as (positions, width)."""
    angles = distance[:, None] * 10_000 ** -(torch.arange(0, width, 2) / width)
    return MARKER_EMBEDDING_SCALE * torch.cat([angles.sin(), angles.cos()], -1)[:, :width]


class PatchEmbedding(nn.Module):
    """A gated projection of each patch, plus embeddings of resolution, distance, time gap and missing fraction.

    Distance to the origin is in bars at every resolution, so patches of the same hour have similar encodings. An empty
    patch is masked.
    """

    position: Tensor
    gap_edges: Tensor

    def __init__(self, branch: BranchLayout, patch_size: int, width: int) -> None:
        super().__init__()
        self.patch = patch_size
        self.count = branch.length // patch_size
        self.project = nn.Linear(patch_size * len(branch.columns), 2 * width)
        self.resolution = create_embedding(width, std=MARKER_EMBEDDING_SCALE)
        self.missing = create_embedding(width)
        self.gap = create_embedding(len(_GAP_EDGES) + 1, width)
        distance = patch_size * branch.bucket * torch.arange(self.count - 1, -1, -1)
        self.register_buffer("position", compute_sinusoidal_encoding(distance, width), persistent=False)
        self.register_buffer("gap_edges", torch.tensor([-torch.inf, *_GAP_EDGES, torch.inf]), persistent=False)

    def forward(self, window: NormalizedWindow) -> MaskedTokens:
        values, present, missing, elapsed = (
            part[:, -self.count * self.patch :].unflatten(1, (self.count, self.patch))
            for part in (window.values, window.is_present, window.missing, window.elapsed)
        )
        max_elapsed = elapsed.amax(-1, keepdim=True)
        # A one-hot product replaces a lookup, whose gradient is slow and is summed in nondeterministic order on a GPU.
        gap = (self.gap_edges[:-1] <= max_elapsed) & (max_elapsed < self.gap_edges[1:])
        gap_embeddings = torch.cat([gap.float(), missing.mean(-1, keepdim=True)], -1) @ torch.cat(
            [self.gap, self.missing[None]]
        )
        tokens = glu(self.project(values.flatten(2))) + gap_embeddings + (self.position + self.resolution)
        return MaskedTokens(tokens, torch.where(present.any(-1), 0.0, -torch.inf))

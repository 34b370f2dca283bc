"""Preprocessing of raw windows and calendar features for the path networks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from purgeline.ml.models.sequences import LOG_RETURN_COLUMNS
from purgeline.ml.training.network import Batch

_HARMONICS = (1, 2, 3)
_SESSION_DECAY_BARS = (1, 4, 16, 64)
# News and orders cluster on round minutes.
_ROUND_MINUTES = (5, 15, 30)
_DAYS_PER_WEEK = 7


@dataclass(frozen=True)
class NormalizedWindow:
    """A preprocessed window, whose `values` (rows, length, columns) are 0 where `is_present` is false.

    All other fields are (rows, length). `session_angle` is the elapsed fraction of the session at the end of a bucket,
    as an angle.
    """

    values: Tensor
    is_present: Tensor
    missing: Tensor
    elapsed: Tensor
    session_angle: Tensor


class WindowNormalizer(nn.Module):
    """Divides returns by the origin's scale, applies a signed log to all columns, and zeroes masked buckets."""

    in_returns: Tensor

    def __init__(self, columns: tuple[str, ...], bucket: int) -> None:
        super().__init__()
        self.register_buffer(
            "in_returns", torch.tensor([name in LOG_RETURN_COLUMNS for name in columns]), persistent=False
        )
        self.metadata_indices = [columns.index(name) for name in ("missing", "elapsed", "day_sin", "day_cos")]
        self.sqrt_bucket = math.sqrt(bucket)

    def forward(self, raw: Tensor, scale: Tensor) -> NormalizedWindow:
        is_present = raw[..., self.metadata_indices[0]] < 1
        raw = raw.nan_to_num(0, 0, 0) * is_present[..., None]
        values = raw * torch.where(self.in_returns, 1 / (self.sqrt_bucket * scale[:, None, None]), 1)
        compressed = values.sign() * values.abs().log1p()
        missing, elapsed, sine, cosine = (raw[..., index] for index in self.metadata_indices)
        return NormalizedWindow(
            compressed, is_present, torch.where(is_present, missing, 1), elapsed, sine.atan2(cosine)
        )


class CalendarEncoder(nn.Module):
    """Encodes each step's position in the session and the week, and its initial log scale, as (rows, steps, SIZE)."""

    SIZE = 2 * len(_HARMONICS) + 2 * len(_SESSION_DECAY_BARS) + len(_ROUND_MINUTES) + _DAYS_PER_WEEK + 1
    harmonics: Tensor
    edges: Tensor
    round: Tensor
    week: Tensor

    def __init__(self, bars_per_day: int) -> None:
        super().__init__()
        self.turn = 2 * math.pi / bars_per_day
        for name, values in {
            "harmonics": _HARMONICS,
            "edges": _SESSION_DECAY_BARS,
            "round": _ROUND_MINUTES,
            "week": range(_DAYS_PER_WEEK),
        }.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def forward(self, batch: Batch) -> Tensor:
        since_open, to_close, weekday = (
            batch[name].float()[..., None] for name in ("since_open", "to_close", "weekday")
        )
        angles = self.turn * since_open * self.harmonics
        proximity = (-since_open / self.edges).exp(), (-to_close / self.edges).exp()
        flags = (since_open % self.round == 0).float(), (weekday == self.week).float()
        return torch.cat([angles.sin(), angles.cos(), *proximity, *flags, batch["level"][..., None]], -1)

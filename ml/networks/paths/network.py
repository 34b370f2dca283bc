"""The shared part of the path networks: input preprocessing, the output head and the loss."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from purgeline.ml.models.mrpt.layout import PathNetworkLayout
from purgeline.ml.networks.losses import compute_masked_mean
from purgeline.ml.networks.paths.heads import HEADS
from purgeline.ml.networks.paths.preprocessing import CalendarEncoder, NormalizedWindow, WindowNormalizer
from purgeline.ml.networks.paths.summaries import WindowSummary
from purgeline.ml.training.network import Batch, TrainableNetwork


@dataclass(frozen=True)
class BodyInputs:
    """The inputs of a body: `statistics` (rows, statistics), `calendar` (rows, steps, features), `symbol` (rows,)."""

    windows: dict[str, NormalizedWindow]
    statistics: Tensor
    calendar: Tensor
    symbol: Tensor


def get_body_input_widths(layout: PathNetworkLayout) -> tuple[int, int]:
    """Return the widths of `BodyInputs.statistics` and `BodyInputs.calendar` for `layout`."""
    summarized_branches = list(layout.branches.values()) if layout.summaries else []
    multi_bar_count = sum(branch.bucket > 1 for branch in summarized_branches)
    return layout.statistics + WindowSummary.RECENT_WIDTH * len(
        summarized_branches
    ), CalendarEncoder.SIZE + WindowSummary.SEASONAL_WIDTH * multi_bar_count


class PathNetwork(TrainableNetwork):
    """A network whose `body` maps `BodyInputs` to (rows, steps, width). Only the body ever runs in bfloat16."""

    def __init__(self, body: nn.Module, layout: PathNetworkLayout, width: int, head: str) -> None:
        super().__init__()
        bars_per_day = layout.bars_per_day
        summarized_branches = layout.branches if layout.summaries else {}
        self.readers = nn.ModuleDict(
            {name: WindowNormalizer(branch.columns, branch.bucket) for name, branch in layout.branches.items()}
        )
        self.summaries = nn.ModuleDict(
            {name: WindowSummary(branch, bars_per_day) for name, branch in summarized_branches.items()}
        )
        self.ahead = CalendarEncoder(bars_per_day)
        self.body = body
        self.head = HEADS[head](width, layout.usual_df)

    def calibrate_summaries(self, sample: Batch) -> None:
        """Fit the standardisation of the window summaries to the training rows in `sample`."""
        for name, summary in self.summaries.items():
            cast(WindowSummary, summary).fit_standardization(self.readers[name](sample[name], sample["scale"]))

    def forward(self, batch: Batch) -> Tensor:
        device = batch["scale"].device.type
        with torch.autocast(device, enabled=False):
            inputs = self._build_body_inputs(batch)
        vectors = self.body(inputs)
        with torch.autocast(device, enabled=False):
            parameters: Tensor = self.head(vectors.float(), batch["df"])
        return parameters

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the mean step loss of `batch`, weighted by its `weight` (rows, 1) if present."""
        target = batch["target"]
        losses = self.head.compute_step_losses(self(batch), target.nan_to_num(), batch["level"])
        return compute_masked_mean(losses * batch.get("weight", 1), target)

    def _build_body_inputs(self, batch: Batch) -> BodyInputs:
        windows = {name: reader(batch[name], batch["scale"]) for name, reader in self.readers.items()}
        summary_windows = [(cast(WindowSummary, summary), windows[name]) for name, summary in self.summaries.items()]
        recent = [summary.compute_recent_averages(window) for summary, window in summary_windows]
        seasonal = [
            summary.compute_seasonal_deviations(window, batch["since_open"])
            for summary, window in summary_windows
            if summary.bucket > 1
        ]
        statistics = torch.cat([batch["statistics"], *recent], -1)
        calendar = torch.cat([self.ahead(batch), *seasonal], -1)
        return BodyInputs(windows, statistics, calendar, batch["symbol"])

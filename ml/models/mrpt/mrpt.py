"""The multi-resolution patch transformer (MRPT) model."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from purgeline.ml.hardware import choose_device
from purgeline.ml.models.contract import Examples
from purgeline.ml.models.mrpt.layout import BranchLayout, PathNetworkLayout
from purgeline.ml.models.mrpt.model_card import MODEL_CARD_FILE_NAME, render_model_card
from purgeline.ml.models.mrpt.params import PATCH_SIZES, MrptParams, TransformerShape
from purgeline.ml.models.mrpt.stepwise import StepwiseModel
from purgeline.ml.models.sequences import BRANCHES

if TYPE_CHECKING:
    from purgeline.ml.training.network import TrainableNetwork

# The number of activations per layer, summed over a micro-batch, at which CPU training is fastest.
_ACTIVATIONS_PER_MICRO_BATCH = 2**19


class MrptModel(StepwiseModel):
    """A transformer on patches of bars at three resolutions, which decodes a distribution for each future bar."""

    type_id = "purgeline.ml.models.mrpt.mrpt.Mrpt"
    params_type = MrptParams
    params: MrptParams
    card: str

    @property
    def branches(self) -> tuple[str, ...]:
        return ("fine",) if self.params.minute_only else tuple(BRANCHES)

    @property
    def micro_batch_size(self) -> int:
        token_count = sum(branch.length // PATCH_SIZES[name] for name, branch in self.layout.branches.items())
        return 1 << (max(1, _ACTIVATIONS_PER_MICRO_BATCH // (token_count * self.params.shape.width)).bit_length() - 1)

    @property
    def shape(self) -> TransformerShape:
        """The transformer's size. With `minute_only`, `hidden` grows to match the parameter count of all branches."""
        shape = self.params.shape
        layout = self.layout
        if not self.params.minute_only:
            return shape
        columns = layout.branches["fine"].columns
        all_branches = {
            name: BranchLayout(columns=columns, bucket=bucket, length=length)
            for name, (bucket, length) in BRANCHES.items()
        }
        full_layout = layout.model_copy(update={"branches": all_branches})
        current_count = self._count_parameters(shape, layout)
        widened_count = self._count_parameters(replace(shape, hidden=shape.hidden + 1), layout)
        return replace(
            shape,
            hidden=shape.hidden
            + round((self._count_parameters(shape, full_layout) - current_count) / (widened_count - current_count)),
        )

    def build_network(self) -> "TrainableNetwork":
        return self._build_network_for(self.shape, self.layout)

    def fit_on_sample(self, fit: Examples, stop: Examples) -> None:
        super().fit_on_sample(fit, stop)
        device = choose_device(self.task.device)
        precision = self.get_execution_options(device, len(fit)).precision
        training_setup = f"Seed {self.task.seed}, on the {device} device, in {precision}."
        parameter_counts = {name: weight.numel() for name, weight in self.build_network().named_parameters()}
        examples_by_role = {"fit": fit, "stop": stop}
        self.card = render_model_card(
            self.params, self.shape, self.layout, parameter_counts, examples_by_role, self.training_log, training_setup
        )

    def save(self, folder: Path) -> None:
        super().save(folder)
        (folder / MODEL_CARD_FILE_NAME).write_text(self.card, encoding="utf-8")

    def load(self, folder: Path) -> None:
        super().load(folder)
        self.card = (folder / MODEL_CARD_FILE_NAME).read_text(encoding="utf-8")

    def _build_network_for(self, shape: TransformerShape, layout: PathNetworkLayout) -> "TrainableNetwork":
        from purgeline.ml.networks.paths import mrpt
        from purgeline.ml.networks.paths.network import PathNetwork

        return PathNetwork(mrpt.MrptBody(self.params, shape, layout), layout, shape.width, self.params.head)

    def _count_parameters(self, shape: TransformerShape, layout: PathNetworkLayout) -> int:
        return sum(weight.numel() for weight in self._build_network_for(shape, layout).parameters())

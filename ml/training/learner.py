"""The optimisation of a network: weight updates, validation loss, and the state needed to resume."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from purgeline.ml.training.config import ExecutionOptions, TrainingConfig
from purgeline.ml.training.network import Batch, BatchSource, TrainableNetwork


class Learner:
    """Applies `total_steps` optimiser updates, none of which synchronises with the device.

    `evaluation_network` is the network itself, or the exponential moving average of its weights. `epoch_totals` holds
    the sums of the losses and gradient norms in the current epoch.
    """

    def __init__(
        self,
        network: TrainableNetwork,
        config: TrainingConfig,
        options: ExecutionOptions,
        device: str,
        total_steps: int,
    ) -> None:
        self.network = network.to(device).train()
        self.config = config
        self.options = options
        self.device = device
        self.total_steps = total_steps
        self.weights = list(network.parameters())
        self.evaluation_network = copy.deepcopy(network) if config.averaging else network
        self.averaged_weights = list(self.evaluation_network.parameters())
        self.loss = _compile_loss(network.compute_loss) if options.is_compiled else network.compute_loss
        self.optimizer = torch.optim.AdamW(
            self.weights, config.learning_rate, config.betas, weight_decay=config.weight_decay, fused=True
        )
        self.best_weights: dict[str, Tensor] = {}
        self.epoch_totals = torch.zeros(2, device=device)
        self.loading_seconds = 0.0

    def update_weights(
        self, step: int, fit_rows: BatchSource, row_indices: Tensor, backward: Callable[[Tensor], None]
    ) -> None:
        """Apply update number `step` on `row_indices` of `fit_rows`, calling `backward` on each micro-batch loss."""
        for micro_batch in row_indices.split(self.options.micro_batch_size or len(row_indices)):
            start = time.perf_counter()
            batch = fit_rows[micro_batch]
            self.loading_seconds += time.perf_counter() - start
            with self._autocast():
                loss = self.loss(batch) * (len(micro_batch) / len(row_indices))
            backward(loss)
            self.epoch_totals[0].add_(loss.detach())
        self.epoch_totals[1].add_(torch.nn.utils.clip_grad_norm_(self.weights, self.config.clip))
        self.optimizer.param_groups[0]["lr"] = self.config.get_learning_rate(step, self.total_steps)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.evaluation_network is not self.network:
            span = max(1.0, min(step + 1, self.config.averaging * self.total_steps))
            get_ema_multi_avg_fn(1 - 1 / span)(self.averaged_weights, self.weights, None)

    def compute_validation_loss(self, stop_rows: BatchSource) -> float:
        """Return the mean loss of `evaluation_network` on `stop_rows`."""
        batches = torch.arange(len(stop_rows), device=self.device).split(
            self.options.micro_batch_size or self.config.batch_size
        )
        self.evaluation_network.eval()
        with torch.no_grad(), self._autocast():
            total = torch.stack(
                [
                    len(row_indices) * self.evaluation_network.compute_loss(stop_rows[row_indices])
                    for row_indices in batches
                ]
            ).sum()
        self.evaluation_network.train()
        return total.item() / len(stop_rows)

    def record_best_weights(self) -> None:
        self.best_weights = {name: weight.clone() for name, weight in self.evaluation_network.state_dict().items()}

    def export_state(self) -> dict[str, Tensor]:
        """Return the weights, optimiser moments, epoch totals and RNG states, keyed by `<part>/<name>`."""
        parts = {"network": self.network.state_dict(), "best": self.best_weights}
        parts |= {f"moments {index}": moments for index, moments in self.optimizer.state_dict()["state"].items()}
        parts["run"] = {"totals": self.epoch_totals, "cpu": torch.get_rng_state()}
        if self.device != "cpu":
            parts["run"][self.device] = torch.get_device_module(self.device).get_rng_state()
        if self.evaluation_network is not self.network:
            parts["judged"] = self.evaluation_network.state_dict()
        return {f"{part}/{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    def restore_state(self, state: Mapping[str, Tensor]) -> None:
        """Restore a `state` that `export_state` returned."""
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in state.items():
            part, _, name = key.partition("/")
            parts[part][name] = tensor
        self.network.load_state_dict(parts["network"])
        self.evaluation_network.load_state_dict(parts.get("judged", parts["network"]))
        moments = {int(part.split()[1]): tensors for part, tensors in parts.items() if part.startswith("moments")}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        self.best_weights = parts["best"]
        run_state = parts["run"]
        self.epoch_totals.copy_(run_state["totals"])
        torch.set_rng_state(run_state["cpu"])
        if self.device != "cpu" and self.device in run_state:
            torch.get_device_module(self.device).set_rng_state(run_state[self.device])

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device, torch.bfloat16, enabled=self.options.precision == "bfloat16")


def _compile_loss(loss: Callable[[Batch], Tensor]) -> Callable[[Batch], Tensor]:
    from torch._functorch import config

    # Networks share their code, and torch silently stops compiling a function after eight variants.
    torch.compiler.reset()
    compiled_loss = torch.compile(loss, dynamic=False)

    def compute_loss(batch: Batch) -> Tensor:
        # The backward pass is traced here, and would otherwise put the float32 head under autocast.
        with config.patch(backward_pass_autocast="off"):  # type: ignore[attr-defined, unused-ignore]
            return compiled_loss(batch)

    return compute_loss

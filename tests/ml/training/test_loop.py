import numpy as np
import pytest
import torch

from purgeline.ml.errors import ModelError
from purgeline.ml.training.config import ExecutionOptions, TrainingConfig
from purgeline.ml.training.loop import train_network
from purgeline.ml.training.network import DeviceBatchSource, TrainableNetwork


class ConstantNetwork(TrainableNetwork):
    def __init__(self):
        super().__init__()
        self.value = torch.nn.Parameter(torch.zeros(()))

    def compute_loss(self, batch):
        return (self.value - batch["target"]).square().mean()


def make_rows_with_mean(mean):
    return DeviceBatchSource({"target": (mean + np.linspace(-1, 1, 256)).astype(np.float32)}, "cpu")


def train_constant(fit_rows, stop_rows, seed=0, **config_overrides):
    network = ConstantNetwork()
    log = train_network(
        network,
        fit_rows,
        stop_rows,
        TrainingConfig(learning_rate=0.02, weight_decay=0, **config_overrides),
        "cpu",
        seed,
    )
    return network.value.item(), log


def test_early_stopping_restores_best_epoch_after_patience():
    value, log = train_constant(make_rows_with_mean(5), make_rows_with_mean(0.5), patience=2)
    assert value == pytest.approx(0.5, abs=0.1)
    assert len(log) - 1 == np.argmin([entry["stop_loss"] for entry in log]) + 2


def test_initial_weights_are_kept_when_validation_loss_only_rises():
    assert train_constant(make_rows_with_mean(1), make_rows_with_mean(-1))[0] == 0


def test_without_stop_rows_all_epochs_run_and_last_weights_are_kept():
    value, log = train_constant(make_rows_with_mean(1), None, epochs=20)
    assert (value, log[-1]["step"]) == (pytest.approx(1, abs=0.05), 20)


def test_row_order_depends_only_on_seed():
    first, same_seed, other_seed = (
        train_constant(make_rows_with_mean(0.1), None, seed, epochs=2)[0] for seed in (0, 0, 1)
    )
    assert first == same_seed != other_seed


def test_divergence_raises_error_naming_learning_rate():
    with pytest.raises(ModelError, match="learning_rate"):
        train_constant(make_rows_with_mean(np.inf), make_rows_with_mean(0))


def test_micro_batches_give_same_update_as_full_batch():
    full_batch_network = ConstantNetwork()
    micro_batch_network = ConstantNetwork()
    for network, options in (
        (full_batch_network, ExecutionOptions()),
        (micro_batch_network, ExecutionOptions(micro_batch_size=5)),
    ):
        log = train_network(
            network, make_rows_with_mean(1), None, TrainingConfig(epochs=2, clip=100), "cpu", 0, options=options
        )
        assert log[1]["gradient_norm"] == pytest.approx(2, abs=0.05)
    assert micro_batch_network.value.item() == pytest.approx(full_batch_network.value.item(), rel=1e-5)


def test_full_averaging_returns_mean_of_weight_trajectory():
    # With a constant gradient, the size of each Adam step equals the learning rate.
    rates = [TrainingConfig(learning_rate=0.02).get_learning_rate(step, 16) for step in range(16)]
    assert train_constant(make_rows_with_mean(1000), None, epochs=2, averaging=1)[0] == pytest.approx(
        np.cumsum(rates).mean(), rel=1e-4
    )


def test_learning_rate_warms_up_then_decays_by_cosine_to_one_tenth():
    rates = [TrainingConfig(learning_rate=1, warm_up=0.2).get_learning_rate(step, 100) for step in (0, 9, 20, 60, 100)]
    assert rates == pytest.approx([0.05, 0.5, 1, 0.55, 0.1])

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, mean_pinball_loss

from purgeline.ml.models.scaling import apply_scaler, fit_scaler
from purgeline.ml.networks.head_losses import LOSS_TERMS, HeadLossInputs
from purgeline.ml.networks.input_layers import ScalingLayer

LEVELS = torch.tensor([0.1, 0.5, 0.9])
TARGET = torch.cat([torch.linspace(-1, 1, 1000), torch.full((10,), torch.nan)])[:, None]


def compute_loss_term(name, quantiles, realized=None):
    """Return the loss term `name` for outcomes uniform on [-1, 1], with their true quantiles as the base."""
    quantiles = torch.as_tensor(quantiles).expand(1, len(TARGET), 1, 3)
    return LOSS_TERMS[name](
        HeadLossInputs(
            quantiles, 2 * LEVELS - 1, TARGET, LEVELS, 1.0 * (LEVELS == 0.5), torch.ones_like(TARGET), realized
        )
    ).item()


def test_pinball_matches_scikit_learn_on_observed_outcomes():
    pairs = zip([-0.5, 0.1, 0.7], LEVELS.tolist(), strict=True)
    expected = np.mean([mean_pinball_loss(TARGET[:1000], [value] * 1000, alpha=level) for value, level in pairs])
    assert compute_loss_term("pinball", [-0.5, 0.1, 0.7]) == pytest.approx(expected, rel=1e-5)


def test_shrinkage_equals_squared_distance_from_base():
    assert compute_loss_term("shrinkage", [-0.8, 0.3, 0.8]) == pytest.approx(0.09 / 3, rel=1e-4)


def test_calibration_equals_squared_coverage_error():
    assert compute_loss_term("calibration", [-0.8, 0.0, 0.8]) < 1e-6
    assert compute_loss_term("calibration", [-0.4, 0.0, 0.8]) == pytest.approx(0.2**2 / 3, rel=0.02)


def test_direction_term_matches_log_loss():
    expected = log_loss(TARGET[:1000, 0] > 0, [1 / (1 + np.exp(-1.5))] * 1000)
    assert compute_loss_term("direction", [-1.0, 0.5, 1.0]) == pytest.approx(expected, rel=1e-5)


def test_distillation_is_zero_when_width_is_proportional_to_realized_volatility():
    assert (
        compute_loss_term("distillation", TARGET.nan_to_num().exp()[..., None] * torch.tensor([-7, 0, 7]), TARGET)
        < 1e-10
    )
    assert compute_loss_term("distillation", [-1.0, 0.0, 1.0], TARGET) == pytest.approx(1 / 6, rel=0.01)


def test_scaling_layer_matches_array_scaling():
    scaler = fit_scaler(np.array([[1.0], [2], [3], [np.nan], [4], [500]]))
    values = np.array([[3], [5], [np.nan], [1e9]], np.float32)
    np.testing.assert_allclose(apply_scaler(values, scaler)[:, 0], [0, 1.349, 0, 6], rtol=1e-6)
    np.testing.assert_array_equal(ScalingLayer(scaler)(torch.from_numpy(values)), apply_scaler(values, scaler))

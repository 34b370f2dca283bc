import pytest
import torch
from scipy import stats

from purgeline.ml.networks.directional import DirectionalNetwork
from purgeline.ml.networks.tabular import FeatureTransformer, build_mlp


def test_updating_only_readout_token_in_last_layer_preserves_output():
    torch.manual_seed(0)
    network = FeatureTransformer(5, 8, 2, 2, 0)
    features = torch.randn(7, 5)
    tokens = network.offset + torch.cat([torch.zeros(7, 1), features], dim=1)[..., None] * network.slope
    for layer in network.layers:
        tokens = layer(tokens, 6)
    torch.testing.assert_close(network(features), network.out(tokens[:, 0]))


@pytest.mark.parametrize("levels", [(0.1, 0.5, 0.9), (0.05, 0.2, 0.95), (0.6, 0.7), (0.5,)])
def test_directional_head_starts_logistic_and_quantiles_never_cross(levels):
    torch.manual_seed(0)
    network = DirectionalNetwork(build_mlp(3, 8, 2, 0), 8, 2, levels)
    batch = {"features": torch.randn(200, 3)}
    assert network(batch)[0, 1].tolist() == pytest.approx([0, *stats.logistic.ppf(levels)], abs=1e-6)
    torch.nn.init.normal_(network.head.weight)
    assert (network(batch)[..., 1:].diff() > 0).all()

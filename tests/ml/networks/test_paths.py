import math

import pytest
import torch
from torch.nn.functional import conv1d, gelu, pad

from purgeline.ml.models.mrpt.layout import BranchLayout
from purgeline.ml.networks.attention import compute_attention
from purgeline.ml.networks.dropout import FastDropout
from purgeline.ml.networks.paths.baselines import TcnTrunk
from purgeline.ml.networks.paths.preprocessing import WindowNormalizer
from purgeline.ml.networks.paths.summaries import WindowSummary
from purgeline.warehouse.features.sequences import SEQUENCE_COLUMNS


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_attention_ignores_masked_tokens(precision):
    query, key, value = torch.randn(3, 2, 4, 9, 8, generator=torch.Generator().manual_seed(0))
    bias = torch.where(torch.arange(9) < 5, 0, -torch.inf).expand(2, 1, 1, -1)
    expected = (query @ key[:, :, :5].mT / 8**0.5).softmax(-1) @ value[:, :, :5]
    attended = compute_attention(query.to(precision), key.to(precision), value.to(precision), bias, 8**-0.5)
    torch.testing.assert_close(attended.float(), expected, rtol=0, atol=8 * torch.finfo(precision).eps)


@pytest.mark.parametrize("keys", [1, 31, 32, 33])
def test_bfloat16_attention_ignores_padding(keys):
    query, key = torch.randn(2, 2, 4, keys, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    attended = compute_attention(query, key, torch.ones_like(key), None, 1)
    torch.testing.assert_close(attended, torch.ones_like(query))


@pytest.mark.parametrize("length", [390, 64, 7])
def test_strided_tcn_equals_dilated_tcn_and_covers_whole_window(length):
    torch.manual_seed(0)
    network = TcnTrunk(BranchLayout(columns=("a", "b"), length=length, bucket=1), 4, 0).double()
    values = torch.randn(3, length, 2).double().requires_grad_()
    series = gelu(network.opening(values))
    for depth, layer in enumerate(network.layers):
        kernel = layer[0].weight.unflatten(1, (3, 4)).mT
        mixed = conv1d(pad(series.mT, (2 * 2**depth, 0)), kernel, layer[0].bias, dilation=2**depth)
        series = series + layer[1:](mixed.mT)
    torch.testing.assert_close(network(values), network.norm(series[:, -1]))
    assert torch.autograd.grad(network(values)[0, 0], values)[0][0].all()


def test_dropout_zeroes_expected_fraction_and_preserves_mean():
    torch.manual_seed(0)
    dropped = FastDropout(0.25)(torch.ones(20_001, 8))
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([0.25] * 8, abs=0.01)
    assert dropped.mean().item() == pytest.approx(1, abs=0.01)
    assert FastDropout(0.25).eval()(torch.ones(9)).eq(1).all()


@pytest.mark.parametrize("rows", [12, 13, 2])
def test_dropout_rows_cycle_through_shared_masks(rows):
    dropped = FastDropout(0.5, mask_count=4)(torch.ones(rows, 64))
    assert len(dropped.unique(dim=0)) == min(rows, 4)
    assert torch.equal(dropped[4:], dropped[: max(rows - 4, 0)])


def test_seasonal_deviations_reflect_range_at_same_time_of_day():
    branch = BranchLayout(columns=tuple(SEQUENCE_COLUMNS), length=26, bucket=30)
    raw = torch.zeros(1, 26, len(SEQUENCE_COLUMNS))
    bucket = (torch.arange(26) + 2) % 13
    angle = 2 * torch.pi * (bucket + 1) / 13
    columns = {"range": torch.where(bucket == 12, 3.0, 1) * 30**0.5, "day_sin": angle.sin(), "day_cos": angle.cos()}
    for name, values in columns.items():
        raw[..., branch.columns.index(name)] = values
    window = WindowNormalizer(branch.columns, 30)(raw, torch.ones(1))
    deviations = WindowSummary(branch, 390).compute_seasonal_deviations(window, torch.tensor([[0, 29, 359, 360, 389]]))[
        0
    ]
    usual = math.log(2) + 0.05
    close = math.log(4) + 0.05
    low, high = (3 * math.log(level / ((12 * usual + close) / 13)) for level in (usual, close))
    assert deviations[:, 0].tolist() == pytest.approx([low, low, low, high, high], rel=1e-4)
    assert deviations[:, 3].tolist() == pytest.approx([high] * 5, rel=1e-4)

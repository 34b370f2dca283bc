import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from purgeline.ml.backbones.backbone import read_weights
from purgeline.ml.backbones.registry import detect_backbone_class
from purgeline.ml.errors import ModelError
from references import moirai


@pytest.fixture(scope="module")
def model_directories(tiny_bolt, tmp_path_factory):
    from references import chronos, timesfm

    directories = {"bolt": tiny_bolt} | {
        name: tmp_path_factory.mktemp(name) for name in ("chronos2", "moirai", "timesfm")
    }
    chronos.write_chronos2(directories["chronos2"])
    timesfm.write_timesfm(directories["timesfm"])
    moirai.write_moirai(directories["moirai"])
    return directories


@cache
def load_backbone(directory, precision="float32"):
    return detect_backbone_class(directory)(directory, "cpu", precision)


def make_windows_with_gaps(window_count, variate_count, seed=0):
    """Return windows in which every second one misses two whole patches in all variates, and the last is all NaN."""
    windows = 30 * np.random.default_rng(seed).standard_t(4, (window_count, variate_count, 160)).astype(np.float32)
    windows[::2, :, 30:70] = np.nan
    windows[-1] = np.nan
    return windows


def test_bolt_tokens_and_first_step_match_reference_pipeline(model_directories):
    from chronos import ChronosBoltPipeline

    windows = make_windows_with_gaps(4, 1)
    reference = ChronosBoltPipeline.from_pretrained(model_directories["bolt"])
    tokens, quantiles = load_backbone(model_directories["bolt"]).embed(windows)
    context = torch.from_numpy(windows[:, 0])
    np.testing.assert_allclose(tokens, reference.embed(context)[0][:, :10], atol=2e-3, rtol=1e-3)
    np.testing.assert_allclose(quantiles, reference.predict(context, 1)[..., 0], atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("variates", [1, 2])
def test_chronos2_matches_reference_pipeline_on_single_window(model_directories, variates):
    from chronos import Chronos2Pipeline

    windows = make_windows_with_gaps(4, variates)[:3]
    reference = Chronos2Pipeline.from_pretrained(model_directories["chronos2"])
    tokens, quantiles = load_backbone(model_directories["chronos2"]).embed(windows)
    for index, window in enumerate(torch.from_numpy(windows)):
        np.testing.assert_allclose(tokens[index], reference.embed([window])[0][0][0, :10], atol=2e-3, rtol=1e-3)
        np.testing.assert_allclose(quantiles[index], reference.predict([window], 1)[0][0, :, 0], atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize("name", ["bolt", "chronos2", "timesfm"])
def test_forecast_matches_reference_and_repeats_last_step_beyond_horizon(model_directories, name):
    from chronos import BaseChronosPipeline

    backbone = load_backbone(model_directories[name])
    windows = make_windows_with_gaps(4, 1)[:, 0]
    path = backbone.forecast_windows(windows, 40)[0]
    window = torch.from_numpy(windows[0])
    if name == "timesfm":
        with torch.inference_mode():
            reference = backbone.model([window[~window.isnan()]], forecast_context_len=160).full_predictions[0, :, 1:]
    else:
        reference = BaseChronosPipeline.from_pretrained(model_directories[name]).predict([window], 16)[0].squeeze(0).T
    np.testing.assert_allclose(path[: len(reference)], reference, atol=1e-2, rtol=1e-3)
    assert (path[len(reference) :] == path[len(reference) - 1]).all()


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(
    ("name", "series"),
    [
        ("bolt", {}),
        ("bolt", {"use_reg_token": False, "prediction_length": 48}),
        ("chronos2", {"max_output_patches": 4, "time_encoding_scale": 100}),
        ("chronos2", {"max_output_patches": 3, "use_arcsinh": False}),
    ],
)
def test_full_window_matches_reference_for_each_config(tmp_path, monkeypatch, name, series, packed):
    from chronos import BaseChronosPipeline

    from references import chronos

    getattr(chronos, f"write_{name}")(tmp_path, **series)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: packed)
    backbone = load_backbone(tmp_path)
    reference = BaseChronosPipeline.from_pretrained(tmp_path)
    windows = np.random.default_rng(0).standard_t(4, (3, 1, 480)).astype(np.float32)
    windows[1, :, :100] = np.nan
    windows[2] = 7
    steps = series.get("prediction_length", 16) if name == "bolt" else 40
    paths = backbone.forecast_windows(windows[:, 0], steps)
    for window, tokens, path in zip(windows, backbone.embed(windows)[0], paths, strict=True):
        context = [torch.from_numpy(window[0])]
        np.testing.assert_allclose(tokens, reference.embed(context)[0][0].squeeze(0)[:30], atol=2e-3, rtol=1e-3)
        np.testing.assert_allclose(path, reference.predict(context, steps)[0].squeeze(0).T, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"feed_forward_proj": "gated-gelu"}, "feed_forward_proj"), ({"num_layers": 9}, "no `encoder.block.2")],
)
def test_unsupported_chronos_config_raises(tiny_bolt, tmp_path, change, message):
    config = shutil.copytree(tiny_bolt, tmp_path / "bolt") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ModelError, match=message):
        load_backbone(config.parent)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(("name", "variates"), [("bolt", 1), ("chronos2", 1), ("chronos2", 2)])
def test_chronos_keeps_all_tensors_on_its_device(model_directories, name, variates, precision):
    backbone = detect_backbone_class(model_directories[name])(model_directories[name], "meta", precision)
    tokens, quantiles = backbone.encode(torch.empty(4, variates, 160, device="meta"))
    assert (tokens.shape, quantiles.shape) == ((4, 10, 16), (4, len(backbone.levels)))
    assert tokens.is_meta


@pytest.mark.parametrize("name", ["bolt", "chronos2"])
def test_window_with_partial_patch_matches_reference_forecast(model_directories, name):
    from chronos import BaseChronosPipeline

    window = make_windows_with_gaps(2, 1)[0, :, :150]
    reference = BaseChronosPipeline.from_pretrained(model_directories[name]).predict([torch.from_numpy(window[0])], 16)
    np.testing.assert_allclose(
        load_backbone(model_directories[name]).forecast_windows(window, 16)[0],
        reference[0].squeeze(0).T,
        atol=1e-2,
        rtol=1e-3,
    )


def test_read_weights_prefers_single_file_and_rejects_overlapping_shards(tmp_path):
    save_file({"a": torch.ones(1)}, tmp_path / "model-1.safetensors")
    save_file({"b": torch.ones(1)}, tmp_path / "model-2.safetensors")
    assert read_weights(tmp_path, "cpu") == {"a": 1, "b": 1}
    save_file({"a": torch.zeros(1)}, tmp_path / "model_old.safetensors")
    with pytest.raises(ModelError, match="`a` is in model_old"):
        read_weights(tmp_path, "cpu")
    save_file({"a": torch.full((1,), 2).bfloat16()}, tmp_path / "model.safetensors")
    assert read_weights(tmp_path, "cpu") == {"a": 2}


def test_reference_chronos2_leaks_between_batch_rows_at_gap(model_directories):
    from chronos import Chronos2Pipeline

    windows = torch.from_numpy(make_windows_with_gaps(4, 1))
    reference = Chronos2Pipeline.from_pretrained(model_directories["chronos2"])
    assert (reference.embed(windows[:3])[0][0] - reference.embed(windows[:1])[0][0]).abs().max() > 0.1


@pytest.mark.parametrize(
    ("name", "variates", "precision"),
    [
        ("bolt", 1, "float32"),
        ("bolt", 1, "bfloat16"),
        ("chronos2", 1, "float32"),
        ("chronos2", 2, "float32"),
        ("chronos2", 2, "bfloat16"),
        ("moirai", 1, "float32"),
        ("moirai", 2, "float32"),
        ("timesfm", 1, "bfloat16"),
    ],
)
def test_tokens_are_bitwise_independent_of_other_batch_rows(model_directories, name, variates, precision):
    backbone = load_backbone(model_directories[name], precision)
    windows = make_windows_with_gaps(80, variates)
    full_batch_outputs = backbone.embed(windows)
    other_windows = make_windows_with_gaps(5, variates, seed=1)
    for index in (0, 7, 63, 66, 79):
        for batch in (windows[index : index + 1], np.concatenate([other_windows, windows[index : index + 1]])):
            for actual, expected in zip(backbone.embed(batch), full_batch_outputs, strict=True):
                np.testing.assert_array_equal(actual[-1], expected[index])


def test_infinite_window_does_not_affect_other_chronos2_rows(model_directories):
    backbone = load_backbone(model_directories["chronos2"])
    clean = torch.from_numpy(make_windows_with_gaps(4, 1))
    corrupted = clean.clone()
    corrupted[1, 0, 5] = torch.inf
    with torch.inference_mode():
        assert torch.equal(backbone.encode(corrupted)[0][[0, 2]], backbone.encode(clean)[0][[0, 2]])


@pytest.mark.parametrize("variates", [1, 2])
def test_moirai_tokens_match_recorded_uni2ts_output(model_directories, variates):
    expected = json.loads(moirai.REFERENCE_PATH.read_text())["tokens"][str(variates)]
    tokens = load_backbone(model_directories["moirai"]).encode(
        torch.from_numpy(moirai.make_reference_windows()[:, :variates])
    )[0]
    np.testing.assert_allclose(tokens[..., :: moirai.RECORD_STRIDE], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["chronos2", "moirai"])
def test_second_variate_affects_tokens_but_its_scale_does_not(model_directories, name):
    backbone = load_backbone(model_directories[name])
    windows = make_windows_with_gaps(4, 2)[1:2]
    tokens = backbone.embed(windows)[0]
    reordered = np.stack([windows[:, 0], windows[:, 1, ::-1]], axis=1)
    assert np.abs(backbone.embed(reordered)[0] - tokens).max() > 0.1
    np.testing.assert_allclose(backbone.embed(4 * windows)[0], tokens, atol=5e-3)


@pytest.mark.parametrize(
    ("config", "message"), [('{"architectures": ["BertModel"]}', "is BertModel"), ("{}", "unknown"), ("{", "be read")]
)
def test_unsupported_or_invalid_config_raises(tmp_path, config, message):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(ModelError, match=message):
        detect_backbone_class(tmp_path)

import logging
import shutil
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch

from helpers.builders import build_assets, create_simulated_workspace, edit_bars, parse_utc
from purgeline.assets.engine.partial_dependencies import get_content_digests_until
from purgeline.assets.steps.inputs import window_encoder
from purgeline.ml.backbones.chronos import ChronosBolt
from purgeline.ml.backbones.tokens import Tokens
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.simulation.market import Market
from purgeline.warehouse.timestamps import DAY, to_microseconds
from purgeline.workspace.graph import WorkspaceGraph
from references import chronos, moirai

ASSET_KEY = "lab/embeddings"


def make_workspace(root, backbone, until=None, **study):
    study = {"models": ["zero-shot"], "backbone": str(backbone), "stride": 8} | study
    return create_simulated_workspace(
        root, Market(symbols=1, days=40, outages=40), {"until": until} if until else {}, **study
    )


def read_embeddings_manifest(workspace):
    return WorkspaceGraph(workspace.root).context.store.read_manifest(ASSET_KEY)


@pytest.fixture(autouse=True)
def force_float32(monkeypatch):
    monkeypatch.setattr("purgeline.assets.steps.inputs.embeddings.get_fastest_precision", lambda device: "float32")


def test_tokens_match_chronos_embeddings_in_finest_first_order(tmp_path, tiny_bolt):
    from chronos import ChronosBoltPipeline

    workspace = make_workspace(tmp_path, tiny_bolt)
    build_assets(workspace, ASSET_KEY)
    graph = WorkspaceGraph(tmp_path)
    origin = workspace.table("lab.embeddings").select("symbol", "origin")[-2]
    tokens = graph.get_study_steps("lab").tables.embeddings.load_tokens(
        graph.context, read_embeddings_manifest(workspace).blocks, origin
    )
    closes = workspace.table("sim.bars").select(pl.col("ts").dt.offset_by("15m"), "close")
    windows = []
    for interval in ("15m", "1h", "4h"):
        last = origin["origin"].dt.truncate(interval)[0]
        grid = pl.datetime_range(last.replace(year=2023), last, interval, eager=True).tail(481).to_frame("ts")
        windows.append(1e4 * np.diff(np.log(grid.join(closes, on="ts", how="left").sort("ts")["close"].to_numpy())))
    expected_tokens, (_, expected_scale) = ChronosBoltPipeline.from_pretrained(tiny_bolt).embed(
        torch.tensor(np.array(windows)).float()
    )
    np.testing.assert_allclose(tokens.load_tokens()[0], expected_tokens[:, :30].flatten(0, 1), atol=3e-3)
    np.testing.assert_allclose(tokens.statistics[0, :, 1], expected_scale, rtol=1e-4)


def test_incremental_build_encodes_only_new_windows_and_matches_rebuild(tmp_path, tiny_bolt, caplog):
    build_assets(make_workspace(tmp_path / "grown", tiny_bolt, until="2024-02-05"), ASSET_KEY)
    before = read_embeddings_manifest(incremental := make_workspace(tmp_path / "grown", tiny_bolt))
    with caplog.at_level(logging.INFO, "purgeline"):
        assert build_assets(incremental, ASSET_KEY)[ASSET_KEY] == 1
    build_assets(rebuilt := make_workspace(tmp_path / "rebuilt", tiny_bolt), ASSET_KEY)
    reused_count = before.blocks[1].counts["windows"]
    february = read_embeddings_manifest(incremental).blocks[1].counts
    assert february["windows encoded"] == february["windows"] - reused_count > 0
    assert (
        f"{february['windows encoded']} windows to encode with {tiny_bolt} and {reused_count} to reuse" in caplog.text
    )
    assert read_embeddings_manifest(incremental).version == read_embeddings_manifest(rebuilt).version
    graph = WorkspaceGraph(incremental.root)
    end = to_microseconds(parse_utc("2024-02-03"))
    step = graph.get_study_steps("lab").tables.embeddings
    early_digests = [
        get_content_digests_until(graph.context, {step: version.blocks}, end)
        for version in (before, read_embeddings_manifest(incremental))
    ]
    assert (
        early_digests[0]
        == early_digests[1]
        != get_content_digests_until(graph.context, {step: before.blocks}, end + DAY)
    )


def test_interrupted_build_resumes_at_unfinished_month(tmp_path, tiny_bolt, monkeypatch):
    workspace = make_workspace(tmp_path, tiny_bolt)
    write = window_encoder.WindowEncoder.write_block
    window_counts = []

    def interrupt_once(*arguments):
        window_counts.append(len(arguments[2]))
        if len(window_counts) == 2:
            raise KeyboardInterrupt
        return write(*arguments)

    monkeypatch.setattr(window_encoder.WindowEncoder, "write_block", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        build_assets(workspace, ASSET_KEY)
    build_assets(workspace, ASSET_KEY)
    january, february = (block.counts["windows"] for block in read_embeddings_manifest(workspace).blocks)
    assert window_counts == [january, february, february]


def test_interrupted_month_resumes_at_unfinished_chunk(tmp_path, tiny_bolt, monkeypatch):
    monkeypatch.setattr(window_encoder, "_MIN_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(window_encoder, "_BATCHES_PER_CHUNK", 4)
    embed = ChronosBolt.embed
    sizes = []

    def interrupt_once(self, windows):
        sizes.append(len(windows))
        if sizes.count(256) == 3 and len(windows) == 256:
            raise KeyboardInterrupt
        return embed(self, windows)

    build_assets(uninterrupted := make_workspace(tmp_path / "undisturbed", tiny_bolt, until="2024-02-01"), ASSET_KEY)
    monkeypatch.setattr(ChronosBolt, "embed", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        build_assets(workspace := make_workspace(tmp_path / "interrupted", tiny_bolt, until="2024-02-01"), ASSET_KEY)
    build_assets(workspace, ASSET_KEY)
    assert sizes.count(256) == read_embeddings_manifest(workspace).counts["windows"] // 256 + 1
    assert read_embeddings_manifest(workspace).version == read_embeddings_manifest(uninterrupted).version


def test_correction_encodes_only_affected_windows_and_corrupt_block_is_not_reused(tmp_path, tiny_bolt):
    build_assets(workspace := make_workspace(tmp_path, tiny_bolt), ASSET_KEY)
    before = workspace.table("lab.embeddings")
    # The bar does not close an hourly bucket, so only the 481 closes of a finest-scale window include it.
    edit_bars(tmp_path / "data" / "SIM1.parquet", pl.col("ts") == parse_utc("2024-01-10 03:15"), close=pl.col("low"))
    build_assets(workspace, ASSET_KEY)
    changed = workspace.table("lab.embeddings").filter(pl.col("digest_1x") != before["digest_1x"])["origin"]
    is_affected = pl.col("origin").is_between(parse_utc("2024-01-10 03:30"), parse_utc("2024-01-15 03:30"))
    assert changed.equals(before.filter(is_affected)["origin"])
    assert read_embeddings_manifest(workspace).counts["windows encoded"] == len(changed) > 0

    version = read_embeddings_manifest(workspace).version
    store = WorkspaceGraph(tmp_path).context.store
    np.load(
        store.get_block_directory(read_embeddings_manifest(workspace).blocks[1].fingerprint) / "tokens.npy",
        mmap_mode="r+",
    )[0] = 0
    assert [error.asset for error in workspace.verify().faults] == [ASSET_KEY]
    assert (build_assets(workspace, ASSET_KEY), read_embeddings_manifest(workspace).version) == (
        {ASSET_KEY: 1},
        version,
    )


def test_insufficient_disk_space_raises_before_encoding(tmp_path, tiny_bolt, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    monkeypatch.setattr(ChronosBolt, "encode", lambda *_: pytest.fail("Bolt.encode was called."))
    with pytest.raises(DataError, match=r"needs 1\.\d MB .* has 1\.0 KB free.*raise `stride`"):
        build_assets(make_workspace(tmp_path, tiny_bolt), ASSET_KEY)


def test_tokens_in_patch_major_order_are_not_published(tmp_path, tiny_bolt, monkeypatch):
    full = Tokens.load_tokens
    monkeypatch.setattr(
        Tokens, "load_tokens", lambda self: full(self).reshape(3, 30, -1).swapaxes(0, 1).reshape(1, 90, -1)
    )
    with pytest.raises(DataError, match="token_layout check failed"):
        build_assets(workspace := make_workspace(tmp_path, tiny_bolt), ASSET_KEY)
    assert read_embeddings_manifest(workspace) is None


def test_batch_dependent_tokens_are_not_published(tmp_path, tiny_bolt, monkeypatch):
    encode = ChronosBolt.encode
    monkeypatch.setattr(ChronosBolt, "encode", lambda self, batch: encode(self, batch + batch.nan_to_num().roll(-1, 0)))
    with pytest.raises(DataError, match="not those of its window alone"):
        build_assets(make_workspace(tmp_path, tiny_bolt), ASSET_KEY)


@pytest.mark.parametrize(("write", "width"), [(chronos.write_chronos2, 16), (moirai.write_moirai, 128)])
def test_multivariate_backbone_embeds_volatility_variate(tmp_path, write, width):
    (weights_directory := tmp_path / "weights").mkdir()
    write(weights_directory)
    build_assets(
        workspace := make_workspace(tmp_path, weights_directory, backbone_variates=["volatility"], stride=96), ASSET_KEY
    )
    assert (
        read_embeddings_manifest(workspace).notes["tokens per origin"],
        read_embeddings_manifest(workspace).notes["width"],
    ) == (90, width)
    last = workspace.table("lab.embeddings").row(-1, named=True)
    assert last["volatility_location_1x"] == pytest.approx(last["scale_1x"], rel=0.2)


def test_bolt_rejects_second_variate(tmp_path, tiny_bolt):
    with pytest.raises(DataError, match="one series at a time"):
        build_assets(make_workspace(tmp_path, tiny_bolt, backbone_variates=["volatility"]), ASSET_KEY)

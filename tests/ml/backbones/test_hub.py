import shutil

import huggingface_hub
import pytest

from purgeline.ml.backbones.hub import BackboneHub
from purgeline.ml.errors import ModelError

COMMIT = "a" * 40


def test_local_revision_changes_when_weights_change(tmp_path, tiny_bolt):
    shutil.copytree(tiny_bolt, tmp_path / "mine")
    original_revision = BackboneHub(tmp_path).resolve_revision("mine", None)
    with (tmp_path / "mine/model.safetensors").open("ab") as weights:
        weights.write(b" ")
    assert BackboneHub(tmp_path).resolve_revision("mine", original_revision) != original_revision


@pytest.fixture
def snapshot(tmp_path, tiny_bolt, monkeypatch):
    """Return a cached snapshot of some/model, with the hub unreachable."""
    original_download = huggingface_hub.snapshot_download

    def download_offline(*arguments, local_files_only=False, **options):
        if not local_files_only:
            raise ConnectionError
        return original_download(*arguments, local_files_only=True, **options)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_offline)
    return shutil.copytree(tiny_bolt, tmp_path / "models--some--model/snapshots" / COMMIT)


def test_cached_pinned_revision_resolves_offline(tmp_path, snapshot):
    assert BackboneHub(tmp_path, str(tmp_path)).folder("some/model", COMMIT) == snapshot


def test_incomplete_snapshot_raises_offline(tmp_path, snapshot):
    (snapshot / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="cannot be fetched"):
        BackboneHub(tmp_path, str(tmp_path)).folder("some/model", COMMIT)

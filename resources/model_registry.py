"""Mirrors a study's model versions from `records/` to the MLflow model registry."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from filelock import FileLock
from pydantic_core import to_json

from purgeline.resources.tracking import REGISTRY_SYNC_DIRECTORY, MlflowTracker, TrackingEntry
from purgeline.warehouse.ledger.holdout_access import read_sealed_scopes
from purgeline.warehouse.serving_records.archive import ServingArchive
from purgeline.warehouse.serving_records.entries import ServedVersion
from purgeline.warehouse.store.atomic import write_file
from purgeline.warehouse.store.hashing import compute_digest

if TYPE_CHECKING:
    from mlflow import MlflowClient

CHAMPION_ALIAS = "champion"
_VERSION_TAG = "purgeline_version"


def publish_versions(tracking: MlflowTracker, archive: ServingArchive) -> None:
    """Register the new versions in `archive` under the study's name, and move the `champion` alias.

    If nothing has changed since the last call, MLflow is not imported.
    """
    name = archive.study_directory.name
    sync_marker = tracking.directory / REGISTRY_SYNC_DIRECTORY / archive.study_directory.name
    sync_marker.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(sync_marker.with_suffix(".lock")):
        promotions = archive.read_promotions()
        state_digest = compute_digest(tracking.uri, promotions.entries)
        if not promotions.champion or (
            sync_marker.exists() and sync_marker.read_text(encoding="utf-8") == state_digest
        ):
            return
        client = tracking.client
        if not client.search_registered_models(f"name = '{name}'"):
            client.create_registered_model(name, description=f"The fits that Purgeline's study {name} may serve.")
        registered_versions = {
            model_version.tags.get(_VERSION_TAG): model_version
            for model_version in client.search_model_versions(f"name = '{name}'")
        }
        for row in promotions.to_table().to_dicts():
            version = promotions.versions[row["version"]]
            tags = {"state": row["state"], "reason": row["reason"]}
            registered = registered_versions.get(str(version.number))
            number = registered.version if registered else _register_version(tracking, client, archive, version)
            for tag, text in tags.items():
                if not registered or registered.tags.get(tag) != text:
                    client.set_model_version_tag(name, number, tag, text)
            if version is promotions.champion:
                client.set_registered_model_alias(name, CHAMPION_ALIAS, number)
        write_file(sync_marker, state_digest)


def _register_version(
    tracking: MlflowTracker, client: MlflowClient, archive: ServingArchive, version: ServedVersion
) -> str:
    from mlflow import pyfunc

    name = archive.study_directory.name
    tags = {_VERSION_TAG: str(version.number), "model": version.model, "fold": str(version.fold.number)}
    run_id = tracking.record_run(TrackingEntry(f"{name}/versions/{version.number}", {}, tags)).id
    with TemporaryDirectory() as temporary_directory:
        pyfunc.save_model(
            f"{temporary_directory}/model",
            loader_module="purgeline.pyfunc",
            data_path=str(archive.get_fit_directory(version.content)),
            pip_requirements=[],
        )
        write_file(Path(temporary_directory, "model", "data", "version.json"), version.model_dump_json())
        write_file(Path(temporary_directory, "model", "data", "study.txt"), name)
        sealed_scopes = list(read_sealed_scopes(archive.records_directory.parent).values())
        write_file(Path(temporary_directory, "model", "data", "sealed.json"), to_json(sealed_scopes))
        client.log_artifacts(run_id, temporary_directory)
    return str(client.create_model_version(name, f"runs:/{run_id}/model", run_id, tags).version)

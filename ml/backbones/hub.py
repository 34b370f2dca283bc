"""Resolution of a backbone's name to a local directory or a Hugging Face Hub snapshot."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from purgeline.ml.errors import ModelError

_FILE_PATTERNS = ("config.json", "*.safetensors")


@dataclass(frozen=True)
class BackboneHub:
    """Resolves a name to a directory relative to `root` if one exists, and otherwise to a Hub repository."""

    root: Path
    cache_directory: str | None = None

    def resolve_revision(self, name: str, pinned_revision: str | None) -> str:
        """Return the revision of the backbone `name`.

        For a local directory it is the hash of the files. For a repository it is `pinned_revision`, or else the latest
        commit.
        """
        if not (self.root / name).is_dir():
            return pinned_revision or self.folder(name, None).name
        hasher = hashlib.sha256()
        for pattern in _FILE_PATTERNS:
            if not (paths := sorted((self.root / name).glob(pattern))):
                raise ModelError(f"The backbone directory {name} has no file that matches {pattern}.")
            for path in paths:
                with path.open("rb") as file:
                    hasher.update(hashlib.file_digest(file, "sha256").digest())
        return hasher.hexdigest()

    def folder(self, name: str, revision: str | None) -> Path:
        """Return the directory of the backbone `name`, downloading it only if `revision` is None or not cached.

        Plugins call it by this name (docs/plugins.md). Raises `ModelError` if the download fails or lacks a required
        file.
        """
        if (self.root / name).is_dir():
            return self.root / name
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        disable_progress_bars()
        download = partial(
            snapshot_download,
            name,
            revision=revision,
            allow_patterns=list(_FILE_PATTERNS),
            cache_dir=self.cache_directory,
        )
        with suppress(OSError, ValueError):
            if revision and _has_required_files(cached_directory := Path(download(local_files_only=True))):
                return cached_directory
        try:
            downloaded_directory = Path(download())
        except (OSError, ValueError) as error:
            raise ModelError(
                f"The backbone {name} is not a local directory, and cannot be fetched from the model hub "
                f"({type(error).__name__}). Check its name and the connection, set `backbone:` to a directory with "
                "its config.json and safetensors, or remove the models that need it."
            ) from error
        if not _has_required_files(downloaded_directory):
            raise ModelError(f"The backbone {name} has no config.json or no safetensors. No other format is supported.")
        return downloaded_directory


def _has_required_files(directory: Path) -> bool:
    return all(any(directory.glob(pattern)) for pattern in _FILE_PATTERNS)

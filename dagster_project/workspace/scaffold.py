"""Generates an initial `purgeline.yaml` by inspecting the user's data files."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

import yaml

from purgeline.recipes import apply_recipe, get_default_models
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.files import find_files, matches_any_pattern
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.ingest.settings_inference import infer_dataset_settings
from purgeline.warehouse.settings import validate_settings
from purgeline.warehouse.store.atomic import write_file
from purgeline.warehouse.timestamps import format_timestamp
from purgeline.warehouse.yaml_parser import SETTINGS_LIMITS, parse_yaml
from purgeline.workspace.config import CONFIG_FILENAME

_SETTING_COMMENTS = {
    "interval": "a longer one resamples",
    "calendar": "24/7, an exchange code such as XNYS, or custom hours",
    "grid": "`clock` if bars start on the hour, `session` if they count from the open",
    "timezone": "of timestamps without an offset",
    "stamp": "`close` if a bar's timestamp is its closing time",
    "market": "spot, or um for USD-M perpetuals with their funding",
}
# Per recipe: the bar interval that it was designed for, and the years of history to download by default.
_DOWNLOAD_DEFAULTS = {
    "intraday-paths": ("1m", 1),
    "minute-direction": ("1m", 1),
    "hourly-direction": ("1h", 5),
    "minute-ceiling": ("1m", 1),
}
_CONFIG_TEMPLATE = """\
# Paths are relative to this directory.
datasets:
  market:
{dataset}
    # until: 2026-01-01  # exclusive; `since` is inclusive
    # Also: funding, actions, instruments, keep_columns.

studies:
  lab:
    recipe: {recipe}
    dataset: market
    size: quick  # `full` is the published scale
    # All that follows is optional, and overrides the recipe.
    models:
{models}
    # horizons: {horizons}
    # stride: 1  # bars between origins
    # split: {split}
"""


def write_workspace(
    root: Path, patterns: Sequence[str], recipe: str, binance: Sequence[str] = (), settings: Sequence[str] = ()
) -> list[str]:
    """Write `purgeline.yaml` into `root`, and return messages on the settings detected and assumed.

    Exactly one of `patterns`, globs relative to the current directory, and `binance`, symbols to download, is required.
    `settings` are dataset overrides of the form `KEY=VALUE`.
    """
    if (root / CONFIG_FILENAME).exists():
        raise DataError(f"{root / CONFIG_FILENAME} exists. Edit it, or pass another directory with --workspace.")
    if bool(patterns) == bool(binance):
        raise DataError("Pass either --files GLOB for local bars or --binance BTCUSDT for a download.")
    study = apply_recipe({"recipe": recipe})
    overrides = dict(map(_parse_setting, settings))
    dataset, messages = (
        _create_download_dataset(binance, recipe, overrides)
        if binance
        else _infer_file_dataset(root, patterns, overrides)
    )
    validate_settings(Dataset, dataset)
    tokens_comment = "  # builds the embedding store, which is slow without a GPU: set a stride"
    models = [
        f"      # - {name}{tokens_comment}" if uses_tokens else f"      - {name}"
        for name, uses_tokens in get_default_models(recipe).items()
    ]
    text = _CONFIG_TEMPLATE.format(
        dataset="\n".join(_format_setting(key, value) for key, value in dataset.items()),
        recipe=recipe,
        models="\n".join(models),
        horizons=json.dumps(study["horizons"]),
        split=json.dumps(study["split"]).replace('"', ""),
    )
    write_file(root / CONFIG_FILENAME, text)
    return [*messages, f"Wrote {root / CONFIG_FILENAME}. Check it, then run `purgeline run`."]


def _infer_file_dataset(
    root: Path, patterns: Sequence[str], overrides: Mapping[str, object]
) -> tuple[dict[str, object], list[str]]:
    exclude = validate_settings(
        Dataset, {"files": (), "interval": "1d", "exclude": overrides.get("exclude", ())}
    ).exclude
    file_names = [
        name
        for name in find_files(Path.cwd(), patterns)
        if not matches_any_pattern(name if Path(name).is_absolute() else os.path.relpath(name, root), exclude)
    ]
    funding = [name for name in file_names if "funding" in Path(name).name.lower()]
    file_names = [name for name in file_names if name not in funding] or file_names
    try:
        detected = infer_dataset_settings(Path.cwd(), file_names, overrides)
    except DataError as error:
        raise DataError(f"{error}\nTo give `init` a setting, add --set KEY=VALUE.") from error
    dataset = {"files": _make_relative_paths(root, patterns)} | (
        {"funding": _make_relative_paths(root, funding)} if funding else {}
    )
    symbols = ", ".join(detected.symbols[:10])
    if len(detected.symbols) > 10:
        symbols += f" and {len(detected.symbols) - 10:,} more"
    messages = [
        f"Found {detected.rows:,} rows of {symbols}, "
        f"from {format_timestamp(detected.span[0])} to {format_timestamp(detected.span[1])}.",
        f"Files: {len(file_names):,} ({'; '.join(detected.layouts)}). Interval: {detected.settings['interval']}.",
        f"Calendar: {validate_settings(Dataset, dataset | detected.settings).calendar_name}.",
        *(
            f"Could not know {description}. Assumed `{key}: {detected.settings[key]}`."
            for key, description in detected.unknown.items()
        ),
    ]
    return dataset | detected.settings, messages


def _make_relative_paths(root: Path, patterns: Sequence[str]) -> object:
    paths = [
        pattern if Path(pattern).expanduser().is_absolute() else os.path.relpath(pattern, root) for pattern in patterns
    ]
    return paths[0] if len(paths) == 1 else paths


def _create_download_dataset(
    symbols: Sequence[str], recipe: str, overrides: Mapping[str, object]
) -> tuple[dict[str, object], list[str]]:
    interval, years = _DOWNLOAD_DEFAULTS.get(recipe, ("15m", 5))
    since = datetime.now(UTC).date().replace(year=datetime.now(UTC).year - years, day=1)
    dataset: dict[str, object] = {"source": "binance", "symbols": [symbol.upper() for symbol in symbols]}
    dataset |= {"market": "spot", "interval": interval, "since": since, **overrides}
    return dataset, [f"The first run downloads {dataset['interval']} bars from Binance, from {dataset['since']} on."]


def _parse_setting(text: str) -> tuple[str, object]:
    key, separator, value = text.partition("=")
    example = "Write it like --set timezone=America/New_York."
    if not separator:
        raise DataError(f"--set {text} is not KEY=VALUE. {example}")
    try:
        return key.strip(), parse_yaml(os.fsencode(value), yaml.BaseLoader, SETTINGS_LIMITS)
    except DataError as error:
        raise DataError(f"--set {key}=... is not KEY=VALUE. {example}\n{error}") from error


def _format_setting(key: str, value: object) -> str:
    yaml_value = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=10**6).strip()[1:-1]
    return f"    {key}: {yaml_value}" + (f"  # {_SETTING_COMMENTS[key]}" if key in _SETTING_COMMENTS else "")

"""Recipes: YAML files that supply the defaults of a study's settings."""

import math
import re
from collections.abc import Mapping
from functools import reduce
from importlib.resources import files
from itertools import product
from typing import Any

import yaml

from purgeline.assets.study.settings import ModelEntry
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.settings import look_up_name
from purgeline.warehouse.yaml_parser import MAX_DEPTH

_RECIPE_FILES = {
    path.name.removesuffix(".yaml"): path for path in files(__name__).iterdir() if path.name.endswith(".yaml")
}
RECIPES = sorted(_RECIPE_FILES)
_MAX_MODEL_COUNT = 500
_MAX_SWEEP_KEYS = 16


def apply_recipe(study: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `study` over its size preset over its recipe, expand every model entry, and include the baseline.

    A recipe's `presets` are named model entries. An item of `models:` inherits from the preset that its `type`, or else
    its name, refers to. If `study` selects another split scheme, only `stop` and `holdout` of the recipe's split are
    retained.
    """
    if "recipe" not in study:
        raise DataError(f"recipe: is missing. Choose from: {', '.join(RECIPES)}.")
    recipe = _read_recipe(str(study["recipe"]))
    size = look_up_name(str(study.get("size", "quick")), recipe["sizes"], "size")
    defaults = _deep_merge(recipe["study"], size)
    presets = _deep_merge(recipe["presets"], defaults.pop("presets", {}))
    split = study.get("split")
    if isinstance(split, dict) and split.get("scheme", defaults["split"]["scheme"]) != defaults["split"]["scheme"]:
        defaults["split"] = {key: defaults["split"][key] for key in defaults["split"].keys() & {"stop", "holdout"}}
    elif isinstance(split, dict) and "period" in split:
        defaults["split"].pop("folds", None)
    settings = _deep_merge(defaults, study)
    if not isinstance(settings["models"], list):
        raise DataError(f"models: must be a list, got {settings['models']!r}.")
    models = []
    for item in settings["models"]:
        models += _expand_sweep(_expand_model_entry(item, presets))
        if len(models) > _MAX_MODEL_COUNT:
            raise DataError(f"models: expands to more than {_MAX_MODEL_COUNT} models.")
    if all(model.get("name") != settings["baseline"] for model in models):
        models.insert(0, _expand_model_entry(settings["baseline"], presets))
    preset_models = [_expand_model_entry(name, presets) for name, preset in presets.items() if "sweep" not in preset]
    return {"spare_models": preset_models} | settings | {"models": models}


def list_preset_names(recipe: str) -> list[str]:
    return list(_read_recipe(recipe)["presets"])


def get_default_models(recipe: str) -> dict[str, bool]:
    """Map each model that `recipe` lists, before sweep expansion, to whether it reads tokens."""
    content = _read_recipe(recipe)
    entries = (_expand_model_entry(item, content["presets"]) for item in content["study"]["models"])
    return {entry["name"]: bool(entry.get("params", {}).get("tokens")) for entry in entries}


def _read_recipe(recipe: str) -> dict[str, Any]:
    return dict(yaml.safe_load(look_up_name(recipe, _RECIPE_FILES, "recipe").read_bytes()))


def _expand_model_entry(item: object, presets: Mapping[str, Any]) -> dict[str, Any]:
    entry = dict(item) if isinstance(item, dict) else {"name": item}
    model_type = str(entry.pop("type", entry.get("name")))
    return _deep_merge({"name": model_type, "type": model_type} | presets.get(model_type, {}), entry)


def _expand_sweep(model: dict[str, Any]) -> list[dict[str, Any]]:
    """Return one model entry for each combination of values in the `sweep:` of `model`.

    A sweep key names a field of the entry or one of its params, with dots for nesting.
    """
    sweep = model.pop("sweep", {})
    if not isinstance(sweep, dict) or not all(isinstance(values, list) and values for values in sweep.values()):
        raise DataError(f"models.{model['name']}.sweep: give each key a list of values, as in `{{width: [16, 64]}}`.")
    if len(sweep) > _MAX_SWEEP_KEYS or any(str(key).count(".") >= MAX_DEPTH for key in sweep):
        raise DataError(
            f"models.{model['name']}.sweep: the limit is {_MAX_SWEEP_KEYS} keys, each of {MAX_DEPTH} dotted parts."
        )
    if math.prod(map(len, sweep.values())) > _MAX_MODEL_COUNT:
        raise DataError(f"models.{model['name']}.sweep: expands to more than {_MAX_MODEL_COUNT} models.")
    models = []
    for values in product(*sweep.values()):
        variant = dict(model)
        for key, value in zip(map(str, sweep), values, strict=True):
            path = key.split(".") if key.split(".")[0] in ModelEntry.model_fields else ["params", *key.split(".")]
            variant = _deep_merge(variant, reduce(lambda inner, part: {part: inner}, reversed(path), value))
            label = value if isinstance(value, str | list) and value else f"{path[-1]}_{value}"
            suffix = re.sub(r"[^a-z0-9-]+", "_", str(label).lower()).strip("_")
            variant["name"] = f"{variant['name']}-{suffix}"
        models.append(variant)
    return models


def _deep_merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `overrides`. Mappings merge recursively; other values are replaced."""
    nested_keys = {key for key in overrides if isinstance(overrides[key], dict) and isinstance(base.get(key), dict)}
    return {**base, **overrides} | {key: _deep_merge(base[key], overrides[key]) for key in nested_keys}

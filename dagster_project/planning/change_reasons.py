"""Human-readable reasons why an asset is stale."""

import json
from collections.abc import Iterator, Mapping, Sequence

from pydantic import JsonValue

from purgeline.assets.engine.lifecycle import serialize_settings
from purgeline.assets.engine.step import Step
from purgeline.warehouse.store.code_version import get_source_digests
from purgeline.warehouse.store.records import BlockPlan, Manifest

_MAX_LISTED_NAMES = 3
_MAX_VALUE_LENGTH = 30


def format_name_list(names: Sequence[str]) -> str:
    """Join the first few `names`, followed by the count of the rest."""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (
        f" and {len(names) - _MAX_LISTED_NAMES:,} more" if len(names) > _MAX_LISTED_NAMES else ""
    )


def describe_code_changes(step: Step, previous: Manifest) -> list[str]:
    """Return a reason that names the modules of `step` that changed since `previous`, or an empty list."""
    if previous.definition == step.definition:
        return []
    current_hashes = get_source_digests(step.code_version)
    modified = [
        name for name in current_hashes if previous.code.get(name, current_hashes[name]) != current_hashes[name]
    ]
    names = modified or sorted(current_hashes.keys() ^ previous.code.keys())
    if not names:
        return []
    return [f"the code changed: {format_name_list([name.removeprefix('purgeline.') for name in names])}"]


def describe_setting_changes(step: Step, previous: Manifest) -> list[str]:
    """Return a reason that names the settings of `step` that changed since `previous`, or an empty list."""
    if previous.definition == step.definition:
        return []
    changed = list(_diff_settings(previous.settings, serialize_settings(step), ""))
    return [f"the settings changed: {format_name_list(changed)}"] if changed else []


def _diff_settings(before: Mapping[str, JsonValue], after: Mapping[str, JsonValue], prefix: str) -> Iterator[str]:
    for name in dict.fromkeys([*after, *before]):
        old = before.get(name)
        new = after.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _diff_settings(old, new, f"{prefix}{name}.")
        elif old != new:
            formatted = [json.dumps(value) for value in (old, new)]
            is_short = max(map(len, formatted)) <= _MAX_VALUE_LENGTH
            yield f"{prefix}{name} ({formatted[0]} to {formatted[1]})" if is_short else prefix + name


def describe_file_changes(previous: Manifest, plans: Sequence[BlockPlan]) -> list[str]:
    """Return reasons that name the source files modified, added or removed between `previous` and `plans`.

    Only blocks that read the user's files directly are compared.
    """
    before, after = (
        {source.file: source.sha256 for plan in blocks if not plan.inputs for source in plan.sources}
        for blocks in (previous.blocks, plans)
    )
    names_by_change = {
        "changed": [name for name in after if before.get(name, after[name]) != after[name]],
        "came": [name for name in after if name not in before],
        "went": [name for name in before if name not in after],
    }
    return [f"{format_name_list(names)} {change}" for change, names in names_by_change.items() if names]

"""Resolves the revisions of pretrained weights, and pins them in the lock file."""

from purgeline.assets.engine.step import Context
from purgeline.assets.study.resolved_study import Study, StudyModel
from purgeline.warehouse.lock import are_pins_in_memory, edit_study_pins


def pin_backbone_revisions(context: Context, study: Study, model: StudyModel) -> dict[str, str]:
    """Return the revision of each backbone that `model` or its ancestors load.

    A backbone that is new to `study` is pinned, except in a dry run.
    """
    if not (names := [name for member in model.family for name in member.needs.backbones]):
        return {}
    with edit_study_pins(context.root, study.name) as pins:
        for name in names:
            if name in pins.revisions or not are_pins_in_memory():
                pins.revisions[name] = context.hub.resolve_revision(name, pins.revisions.get(name))
        return {name: pins.revisions[name] for name in names if name in pins.revisions}

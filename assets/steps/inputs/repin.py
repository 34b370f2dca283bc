"""Repinning of a changed split, with warnings about the data that the change exposes."""

from collections.abc import Iterator

from purgeline.assets.engine.step import Context
from purgeline.assets.steps.inputs.splits import SplitsStep
from purgeline.warehouse.ledger.entries import get_role_scope
from purgeline.warehouse.ledger.ledger import read_ledger
from purgeline.warehouse.lock import StudyPins, read_lock
from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.split_plan import SplitPlan
from purgeline.warehouse.timestamps import format_timestamp

_DEVELOPMENT_ROLES = (Role.FIT, Role.STOP, Role.VALIDATION)


def repin_split(context: Context, splits: SplitsStep) -> list[str]:
    """Pin the split that `splits` now proposes, and return messages on what changed and what that exposes.

    If the split changes, the study's `serve` pin is cleared.
    """
    old_plan = read_lock(context.root).studies.get(splits.study.name, StudyPins()).geometry
    new_plan = splits.pin_split_plan(context, replace=True)
    if old_plan == new_plan:
        return ["The split is already pinned as the settings and the bars give it."]
    holdout = get_role_scope(new_plan, Role.HOLDOUT)
    read_warnings = []
    if holdout:
        read_warnings = [
            f"The new holdout has been read. {read}."
            for read in read_ledger(context.root).describe_holdout_reads(holdout)
        ]
    return [
        *(_describe_exposures(old_plan, new_plan) if old_plan else ()),
        *read_warnings,
        f"Pinned. Rebuild with `purgeline run {splits.study.name}`.",
    ]


def _describe_exposures(old_plan: SplitPlan, new_plan: SplitPlan) -> Iterator[str]:
    for old_roles, new_roles, description in (
        ([Role.HOLDOUT], _DEVELOPMENT_ROLES, "was holdout, and will now be trained or validated on"),
        (_DEVELOPMENT_ROLES, [Role.HOLDOUT], "becomes holdout, but has already been trained or validated on"),
    ):
        old_span = old_plan.get_span(*old_roles)
        new_span = new_plan.get_span(*new_roles)
        if old_span and new_span and (start := max(old_span[0], new_span[0])) < (end := min(old_span[1], new_span[1])):
            yield f"{format_timestamp(start)} to {format_timestamp(end)} {description}."
    for symbols, description in (
        (set(new_plan.universe) - set(old_plan.universe), "join"),
        (set(old_plan.universe) - set(new_plan.universe), "leave"),
    ):
        if symbols:
            yield f"These symbols {description} the universe: {', '.join(sorted(symbols))}."

"""The rebuild limit (`schedule.max_rebuild`), which stops a scheduled run from rebuilding most of a workspace."""

from collections.abc import Iterator, Sequence

import polars as pl

from purgeline.assets.engine.lifecycle import sort_topologically
from purgeline.assets.engine.step import Step
from purgeline.assets.steps.dataset.bars import BarsStep
from purgeline.assets.steps.inputs.embeddings import EmbeddingsStep
from purgeline.assets.steps.serving.refits import RefitsStep
from purgeline.assets.steps.training.fits import FitStep
from purgeline.planning.dry_run import DryRunPlanner
from purgeline.planning.dry_run_context import open_dry_run_context
from purgeline.warehouse.errors import DataError
from purgeline.workspace.graph import WorkspaceGraph

_EXPENSIVE_STEP_TYPES: dict[str, type[Step]] = {"fits": FitStep, "embeddings": EmbeddingsStep, "refits": RefitsStep}


class RebuildLimitError(DataError):
    """A scheduled run exceeds the rebuild limit. Nothing was modified, and the limit does not apply to manual runs."""


def check_rebuild_limit(graph: WorkspaceGraph, steps: Sequence[Step], max_rebuild: float) -> None:
    """Raise `RebuildLimitError` if running `steps` would rebuild more than the fraction `max_rebuild`.

    The limit applies to the stored bars of a dataset that changed, and to the fits, embeddings or refits of a study
    that a change of code, settings or lock may invalidate. A first build does not count.
    """
    if max_rebuild >= 1:
        return
    with open_dry_run_context(graph) as context:
        # Downstream steps do not affect the limit.
        relevant_steps = sort_topologically(
            [step for step in steps if isinstance(step, (BarsStep, *_EXPENSIVE_STEP_TYPES.values()))]
        )
        planner = DryRunPlanner(graph, context, relevant_steps)
        fractions = list(_compute_rebuild_fractions(graph, planner))
    for subject, fraction, reason in fractions:
        if fraction > max_rebuild:
            raise RebuildLimitError(
                f"This scheduled run would rebuild up to {fraction:.0%} of {subject}, and `schedule.max_rebuild` "
                f"allows {max_rebuild:.0%}. {reason}. Nothing was changed. See it all with `purgeline run --dry-run`, "
                "then start it yourself with `purgeline run`."
            )


def _compute_rebuild_fractions(graph: WorkspaceGraph, planner: DryRunPlanner) -> Iterator[tuple[str, float, str]]:
    """Yield (subject, fraction to rebuild, reason) for each dataset and each expensive step type of a study."""
    for name, dataset in graph.datasets.items():
        if dataset.bars in planner.changes:
            yield (
                f"the bars of {name}",
                _compute_changed_bar_fraction(planner, dataset.bars),
                _format_reasons(planner, dataset.bars.files),
            )
    for name in graph.studies:
        for category, step_type in _EXPENSIVE_STEP_TYPES.items():
            study_steps = [
                step for step in planner.changes if isinstance(step, step_type) and step.key.startswith(f"{name}/")
            ]
            stored_counts = {
                step: len(manifest.blocks)
                for step in study_steps
                if (manifest := planner.store.read_manifest(step.key))
            }
            # If the lock or a parent changed, even a block with the same inputs may be replaced.
            invalidated_counts = {
                step: count if (change := planner.changes[step]).action == "may" else min(count, change.blocks or 0)
                for step, count in stored_counts.items()
                if step in planner.redefined
            }
            if any(invalidated_counts.values()):
                root_cause = next(
                    step
                    for step in sort_topologically([max(invalidated_counts, key=invalidated_counts.__getitem__)])
                    if step in planner.redefined
                )
                yield (
                    f"the {category} of {name}",
                    sum(invalidated_counts.values()) / sum(stored_counts.values()),
                    _format_reasons(planner, root_cause),
                )


def _compute_changed_bar_fraction(planner: DryRunPlanner, bars: BarsStep) -> float:
    """Return the fraction of the stored rows of `bars` that were modified or deleted."""
    context = planner.context
    previous = planner.store.read_manifest(bars.key)
    if not previous or not previous.rows or not planner.is_fully_known(bars):
        return 0.0
    current_blocks = {block.name: block for block in context.get_current_manifest(bars).blocks}
    changed_rows = 0
    for old in previous.blocks:
        if not (new := current_blocks.get(old.name)):
            changed_rows += old.rows
        elif new.content != old.content and planner.store.has_block(old.fingerprint):
            before, after = (context.scan_table([block], bars.table) for block in (old, new))
            common_columns = [name for name in before.collect_schema() if name in after.collect_schema()]
            changed_rows += (
                before.join(after, on=common_columns, how="anti", nulls_equal=True).select(pl.len()).collect().item()
            )
    return changed_rows / previous.rows


def _format_reasons(planner: DryRunPlanner, step: Step) -> str:
    return f"For {step.key}, {'; '.join(planner.changes[step].reasons) or 'nothing changed'}"

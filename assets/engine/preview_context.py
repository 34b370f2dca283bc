"""Builds steps outside a run, without publishing them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from purgeline.assets.engine import lifecycle
from purgeline.assets.engine.step import Context, Step
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.store.records import Block, BlockPlan, Manifest


@dataclass(frozen=True)
class PreviewContext(Context):
    """A context with unpublished versions of some steps, which no other reader sees. Later runs reuse the blocks."""

    unpublished: dict[str, Manifest] = field(default_factory=dict)

    def get_current_manifest(self, step: Step) -> Manifest:
        return self.unpublished.get(step.key) or super().get_current_manifest(step)

    def update_step(self, step: Step) -> None:
        """Build an unpublished version of `step` from its parents in this context.

        Raises `DataError` if a blocking check fails.
        """
        lifecycle.record_trials(self, step)
        planned = lifecycle.plan_blocks(self, step)
        list(lifecycle.build_missing_blocks(self, step, planned.plans))
        outcome = lifecycle.run_asset_checks(self, step, planned)
        if outcome.errors:
            raise DataError(f"{step.key}: {' '.join(outcome.errors)}")
        self.unpublished[step.key] = outcome.manifest

    def build_blocks(self, step: Step, plans: Iterable[BlockPlan]) -> list[Block]:
        """Build any missing blocks of `plans`, and return all their blocks."""
        built_plans = lifecycle.build_missing_blocks(self, step, list(plans))
        return [self.store.read_block(plan.fingerprint).model_copy(update=dict(plan)) for plan in built_plans]

"""The asset check that a study's features and labels are aligned."""

from purgeline.assets.engine.step import AssetCheck, UnpublishedVersion
from purgeline.assets.model_io.data_loader import ModelInputSteps
from purgeline.assets.steps.inputs.origins import select_sample_blocks
from purgeline.warehouse.audit.alignment import find_first_misalignment
from purgeline.warehouse.store.records import CheckResult


def make_alignment_check(tables: ModelInputSteps) -> AssetCheck:
    """Return a check that sampled blocks of the features and labels in `tables` agree on origins and returns."""

    def check(version: UnpublishedVersion) -> CheckResult:
        context = version.context
        labels = {block.name: block for block in context.get_current_manifest(tables.labels).blocks}
        for block in select_sample_blocks(context.get_current_manifest(tables.features).blocks):
            features = context.scan_table([block], tables.features.table).collect()
            outcomes = context.scan_table([labels[block.name]], tables.labels.table).collect()
            if error := find_first_misalignment(features, outcomes, tables.study.features):
                return CheckResult(passed=False, message=error)
        return CheckResult(
            passed=True, message="Their origins are the same, and so is every return that both describe."
        )

    return AssetCheck("alignment", "Features and labels agree on the origins and the returns.", check)

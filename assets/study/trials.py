"""The trial entries that record in the ledger which rows a study reads."""

from collections.abc import Mapping, Sequence

from purgeline.assets.study.resolved_study import Study
from purgeline.warehouse.ledger.entries import LedgerScope, TrialEntry, get_role_scope
from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.split_plan import SplitPlan
from purgeline.warehouse.timestamps import to_datetime


def get_validation_scope(study: Study, split_plan: SplitPlan) -> LedgerScope:
    """Return the scope of the rows whose losses a run shows, which are those of `stop` and `validation`.

    It ends one bar before the validation period, as the last label does.
    """
    scope = get_role_scope(split_plan, Role.STOP, Role.VALIDATION)
    assert scope
    return scope.model_copy(update={"end": scope.end - study.dataset.interval})


def build_validation_trial(study: Study, split_plan: SplitPlan, models: Mapping[str, str]) -> TrialEntry:
    """Return the entry that says `study` validated `models`, which maps each identity to a model name."""
    scope = get_validation_scope(study, split_plan)
    return TrialEntry(study=study.name, scope=scope, role=Role.VALIDATION, models=dict(models))


def build_forward_trials(
    study: Study, split_plan: SplitPlan, last_origin: int, sealed: Sequence[LedgerScope]
) -> list[TrialEntry]:
    """Return the entries that say `study` read the forward rows up to `last_origin`, except those in `sealed`."""
    spans = {symbol: [(split_plan.refit_anchor, to_datetime(last_origin + 1))] for symbol in split_plan.universe}
    for scope in sealed:
        for symbol in filter(scope.has_symbol, spans):
            remainders = [
                remainder
                for start, end in spans[symbol]
                for remainder in ((start, min(end, scope.start)), (max(start, scope.end), end))
            ]
            spans[symbol] = remainders
    trials = []
    for start, end in sorted({span for symbol_spans in spans.values() for span in symbol_spans if span[0] < span[1]}):
        symbols = tuple(symbol for symbol, symbol_spans in spans.items() if (start, end) in symbol_spans)
        scope = LedgerScope(symbols=symbols, start=start, end=end)
        trials.append(TrialEntry(study=study.name, scope=scope, role=Role.FORWARD, models={}))
    return trials

"""The description of a study's evaluation protocol that accompanies its results."""

from purgeline.assets.steps.inputs.step_records import EmbeddingsManifestNotes
from purgeline.assets.study.resolved_study import Study
from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.split_plan import SplitPlan
from purgeline.warehouse.timestamps import format_duration, format_timestamp


def describe_protocol(
    study: Study, split_plan: SplitPlan, embedding_notes: EmbeddingsManifestNotes | None
) -> dict[str, str]:
    """Return the protocol of `study` as text by heading. `embedding_notes` is None without an embedding store."""
    settings = study.settings
    split = split_plan.split
    target = study.target
    interval = format_duration(study.calendar.interval)
    clock = "with each symbol's own dates" if split.scheme == "per-symbol" else "on one clock for all symbols"
    window = f", training on the last {format_duration(split.window)}" if split.window else ""
    simulated = "simulated " if study.dataset.simulated else ""
    folds = f", {len(split_plan.folds)} folds" if len(split_plan.folds) > 1 else ""
    protocol = {
        "recipe": f"{settings.recipe}, {settings.size}",
        "dataset": (f"{settings.dataset}: {simulated}{interval} bars, {study.dataset.calendar_name}"),
        "symbols": _format_names(list(split_plan.universe)),
        "held-out symbols": _format_names(list(split.held_out)),
        "left out for coverage": _format_names(
            [
                f"{symbol} ({f'{share:.0%}' if share else 'no training bars'})"
                for symbol, share in split_plan.excluded.items()
            ]
        ),
        "target": f"{target.name}: {' '.join((type(target).__doc__ or '').splitlines()[0].split())}".replace("`", ""),
        "filter": f"{target.filter}, for fitting and accuracy only" if target.filter else "",
        "horizons, in bars": ", ".join(map(str, study.horizons)),
        "quantile levels": ", ".join(map(str, settings.levels)),
        "stride": f"an origin every {study.stride} bars" if study.stride > 1 else "an origin at every bar",
        "features": str(len(study.features)),
        "split": f"{split.scheme}{folds}{window}, {clock}",
        "validation": " to ".join(map(format_timestamp, split_plan.get_span(Role.VALIDATION) or ())) + " UTC",
        "early stopping": "on the stop rows alone, which end training and come before validation",
        "purge": f"{format_duration(study.embargo)} before each boundary" if study.embargo else "the longest horizon",
        "intervals": "95%, from a circular block bootstrap of whole days",
        "seed": str(settings.seed),
    }
    if split.scheme == "unpurged":
        protocol["purge"] = "none before validation: a leaky control"
    if embedding_notes:
        protocol["backbone"] = (
            f"{settings.backbone} at {str(embedding_notes.revision)[:12]}, in {embedding_notes.precision}, "
            f"pretrained on data up to {embedding_notes.pretrained_until} at the latest"
        )
    return {name: text for name, text in protocol.items() if text}


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")

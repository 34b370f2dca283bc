"""Inference of a dataset's settings (interval, calendar, time zone and timestamp convention) from its files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import Ints, to_epoch_microseconds
from purgeline.warehouse.calendars.settings import ALWAYS_OPEN, WEEKDAYS_OPEN, CustomCalendar
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.calendar_fit import BarSample, Interpretation
from purgeline.warehouse.ingest.calendar_inference import CalendarInference
from purgeline.warehouse.ingest.grid import compute_time_steps, find_modal_step
from purgeline.warehouse.ingest.reader import BarFileReader
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.ingest.vendors import OHLCV_COLUMNS
from purgeline.warehouse.settings import validate_settings
from purgeline.warehouse.store.layout import compute_symbol_indices
from purgeline.warehouse.timestamps import DAY, MINUTE, WEEK, format_duration

_MAX_SAMPLE_ROWS = 50_000
_MAX_SAMPLE_DURATION = 5 * 365 * DAY


@dataclass(frozen=True)
class InferredDataset:
    """`settings` holds the provided and inferred values. `unknown` describes, by key, what has only its default."""

    settings: dict[str, object]
    unknown: dict[str, str]
    layouts: list[str]
    symbols: list[str]
    rows: int
    span: tuple[int, int]


def infer_dataset_settings(root: Path, files: Sequence[str], provided: Mapping[str, object]) -> InferredDataset:
    """Read `files` under `root`, and infer the dataset settings that are not in `provided`.

    Raise DataError, naming the setting, if the files leave the calendar, time zone or convention ambiguous.
    """
    # These settings read a date as a date, and any other naive timestamp as UTC unless `timezone` is provided.
    dataset = validate_settings(Dataset, {"files": (), **provided, "interval": "1d", "calendar": WEEKDAYS_OPEN})
    layouts = set()
    spans = []
    steps_by_file: dict[str, int] = {}
    has_naive_timestamps = False
    has_open_time_headers = True
    for file in files:
        reader = BarFileReader(root, file, dataset)
        for batch in reader.read_batches():
            rows = batch.drop_nulls(["symbol", "ts"]).select("symbol", "ts").sort("symbol", "ts")
            timestamp = pl.col("ts").to_physical()
            spans.append(
                rows.group_by("symbol").agg(pl.len(), first=timestamp.min(), last=timestamp.max(), file=pl.lit(file))
            )
            if file not in steps_by_file and (
                step := _find_step(to_epoch_microseconds(rows["ts"]), compute_symbol_indices(rows))
            ):
                steps_by_file[file] = step
        layouts.add(reader.table.layout)
        has_naive_timestamps |= reader.timestamp_parser.has_naive_timestamps
        has_open_time_headers &= reader.has_open_time_header
    if not any(map(len, spans)):
        raise DataError("The files hold no bars with parsable timestamps. Check `columns:`.")
    symbol_spans = pl.concat(spans)
    sample = _read_sample(root, symbol_spans, steps_by_file, dataset)
    steps = set(steps_by_file.values()) or {sample.interval}
    interval = _find_common_interval(steps)

    settings: dict[str, object] = {"interval": "1w" if interval == WEEK else format_duration(interval)}
    stamp = {"stamp": "open"} if has_open_time_headers else {}
    provided_dataset = validate_settings(Dataset, {"files": (), **settings, **stamp, **provided})
    interpretation = CalendarInference(sample, provided_dataset).infer_interpretation()
    settings |= _to_settings(interpretation) | dict(provided)

    unknown = {}
    if interpretation.calendar == ALWAYS_OPEN and not has_open_time_headers:
        unknown["stamp"] = "whether timestamps mark a bar's open or its close"
    if has_naive_timestamps and interpretation.calendar in (ALWAYS_OPEN, WEEKDAYS_OPEN) and interpretation.timezone:
        unknown["timezone"] = "the time zone of the timestamps, which have none"
    if len(steps) > 1:
        unknown["interval"] = (
            f"one interval: the files have bars every {', '.join(map(format_duration, sorted(steps)))}"
        )
    first, last = symbol_spans.select(pl.col("first").min(), pl.col("last").max()).row(0)
    return InferredDataset(
        settings,
        {key: description for key, description in unknown.items() if key not in provided},
        sorted(layouts),
        sorted(set(symbol_spans["symbol"])),
        int(symbol_spans["len"].sum()),
        (first, last),
    )


def _find_step(timestamps: Ints, symbol_ids: Ints) -> int | None:
    """Return the most frequent step of `timestamps`: a week, or else at most a day. Return None if there is none."""
    if not len(steps := compute_time_steps(timestamps, symbol_ids)):
        return None
    step, _ = find_modal_step(steps)
    return step if step == WEEK else min(step, DAY)


def _find_common_interval(steps: set[int]) -> int:
    """Return the shortest interval to which files with any of `steps` can be resampled."""
    common = int(np.lcm.reduce([MINUTE, *steps]))
    return common if common == WEEK or (0 < common <= DAY and DAY % common == 0) else MINUTE


def _read_sample(
    root: Path, symbol_spans: pl.DataFrame, steps_by_file: Mapping[str, int], dataset: Dataset
) -> BarSample:
    """Return bars of the symbol that has the most rows in `symbol_spans`, from its latest files of one interval."""
    is_selected = pl.col("symbol").is_in(dataset.symbols)
    totals = symbol_spans.group_by("symbol").agg(pl.col("len").sum())
    symbol = totals.sort(~is_selected, "len", "symbol", descending=[False, True, False])[0, "symbol"]
    files = symbol_spans.filter(symbol=symbol).sort("last", descending=True)["file"].unique(maintain_order=True)
    step = min((steps_by_file[file] for file in files if file in steps_by_file), default=None)
    files = files.filter([steps_by_file.get(file, step) == step for file in files])
    rows = pl.DataFrame()
    is_naive = False
    for file in files:
        reader = BarFileReader(root, file, dataset)
        for batch in reader.read_batches():
            symbol_rows = batch.filter(symbol=symbol).drop_nulls("ts").select("ts", pl.col(OHLCV_COLUMNS).cast(float))
            rows = pl.concat([rows, symbol_rows], how="diagonal")
            if rows.height >= _MAX_SAMPLE_ROWS:
                break
        is_naive |= reader.timestamp_parser.has_naive_timestamps and not dataset.timezone
        if rows.height >= _MAX_SAMPLE_ROWS:
            break
    timestamp = pl.col("ts").to_physical()
    rows = rows.filter(timestamp > timestamp.max() - _MAX_SAMPLE_DURATION).unique("ts", keep="first")
    rows = rows.sort("ts").tail(_MAX_SAMPLE_ROWS)
    times = to_epoch_microseconds(rows["ts"])
    if not (step := step or _find_step(times, np.zeros_like(times))):
        raise DataError("The files hold too few bars with parsable timestamps to infer their interval.")
    return BarSample(
        files[0], step, is_naive, times, *(rows[name].fill_nan(0).fill_null(0).to_numpy() for name in OHLCV_COLUMNS)
    )


def _to_settings(interpretation: Interpretation) -> dict[str, object]:
    calendar = interpretation.calendar
    settings: dict[str, object] = {
        "calendar": calendar.model_dump(exclude_defaults=True) if isinstance(calendar, CustomCalendar) else calendar,
        "stamp": interpretation.stamp,
    }
    if interpretation.timezone:
        settings["timezone"] = interpretation.timezone
    if interpretation.grid == "clock":
        settings["grid"] = interpretation.grid
    return settings

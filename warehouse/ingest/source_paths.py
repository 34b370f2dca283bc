"""Inference of a file's symbol and date from its path."""

import re
from collections.abc import Iterable
from pathlib import Path

from purgeline.warehouse.errors import DataError
from purgeline.warehouse.timestamps import DAY, get_month_start

SYMBOL_PLACEHOLDER = "{symbol}"
_FILE_SUFFIXES = re.compile(r"( \(\d+\))?(\.(csv|tsv|txt|json|parquet|pq|feather|arrow|ipc|xlsx|zip|gz))*$", re.I)
_KRAKEN_MINUTES = re.compile(r"(?<=[A-Z]{3})_(1|5|15|30|60|240|720|1440)$")
_YEAR = r"(?:19|20)\d\d"
_FULL_DATE = re.compile(rf"(?<![^-_ ])({_YEAR}([-_.])\d\d\2\d\d(T[\d:-]+Z?)?|\d\d([-_.])\d\d\4{_YEAR})(?![^-_ ])")
_PATH_DATE = re.compile(rf"(?<!\d)({_YEAR})(?:[-_./]|/month=)?(0[1-9]|1[0-2])(?:[-_./]|/day=)?([0-3]\d)(?!\d)")
_INTERVAL = r"\d+(m|min|mins|minute|h|hour|d|day)|[mhd]\d\d?"
# A token that ends the symbol in a name.
_SUFFIX_TOKEN = re.compile(rf"{_INTERVAL}|{_YEAR}(\d\d){{0,2}}|funding(rate)?|daily", re.I)
# A token that partitions one symbol's rows by time or interval. `3M` may be a name, unlike `3m`.
_PARTITION_TOKEN = re.compile(rf"(?!\d+M$)(?i:{_INTERVAL}|{_YEAR}(\d\d){{0,2}}|{_YEAR}Q\d|Q\d|\d\d?|daily|hourly)")
# A token that describes content. In upper case most of these could be tickers, such as SPOT.
_GENERIC_TOKEN = re.compile(
    r"(?i:ohlcv?|csv|parquet)|\d+M?|(?![A-Z]+$)(?i:data|bars?|candles?|klines?|prices?|quotes|trades|history|historical"
    r"|export|part|raw|spot|futures|perp|minute|hour|day|monthly|intraday|adjusted|unadjusted|old|new|archive|updates?)"
)
_TICKER = re.compile(r"[\d^]*[A-Z]([A-Z\d].*|[^a-z]*)|\d{4,6}(\.[A-Z]+)?")
_SYMBOL_PARTITION = re.compile(r"(?:symbol|ticker|pair|instrument)=(.+)", re.I)


def infer_symbol(file: str, symbol_path: str | None = None, span: tuple[int, int] | None = None) -> str:
    """Return the symbol that the path `file` implies, or the part of it that `symbol_path` marks.

    It is BTCUSDT for `binance_BTCUSDT_1h.zip` and `BTCUSDT/1h/2024/01.parquet`. `span` has the first and last
    timestamp of the file's rows, which tell whether `2002.csv` is named after a year or a ticker.
    """
    if symbol_path:
        return _match_symbol_path(file, symbol_path)
    path = Path(file)
    if partition := next(filter(None, map(_SYMBOL_PARTITION.fullmatch, path.parts[:-1])), None):
        return partition[1]
    stem = _get_stem(path)
    directories = _list_named_directories(path)
    is_numeric_ticker = bool(re.fullmatch(r"\d{4,6}", stem)) and not _is_period(stem, span)
    if is_numeric_ticker or not _is_generic_name(stem):
        return _extract_symbol(stem)
    nearest = next((name for name in directories if not _is_generic_directory(name)), "")
    if _TICKER.fullmatch(_extract_symbol(nearest)):
        return _extract_symbol(nearest)
    if _is_partition_name(stem):
        return next(iter(directories), "") or path.parent.name or stem
    return _extract_symbol(stem)


def infer_date(file: str) -> str | None:
    """Return the last date in the path `file` as `2024-01-31`, or None if it has none."""
    dates = _PATH_DATE.findall(file)
    return "-".join(dates[-1]) if dates else None


def require_unambiguous_symbols(symbols_by_file: Iterable[tuple[str, str]]) -> None:
    """Raise DataError if two paths gave one symbol, but differ in a directory that could be the symbol instead."""
    first_files: dict[str, tuple[str, set[str]]] = {}
    for file, symbol in symbols_by_file:
        path = Path(file)
        is_ticker = bool(_TICKER.fullmatch(symbol))
        if symbol not in file or (is_ticker and symbol in path.name):
            continue
        candidates = {
            _extract_symbol(name)
            for name in _list_named_directories(path)
            if not _is_generic_directory(name) and (_TICKER.fullmatch(name) or not is_ticker)
        }
        other_file, other_candidates = first_files.setdefault(symbol, (file, candidates))
        if (unshared := candidates - other_candidates) and other_candidates - candidates:
            example = "/".join(SYMBOL_PLACEHOLDER if part == min(unshared) else part for part in path.parts[:-1])
            raise DataError(
                f"{other_file} and {file} would both be the symbol {symbol!r}. Mark the symbol in the path, as in "
                f'`symbol_path: "{example.partition(SYMBOL_PLACEHOLDER)[0]}{SYMBOL_PLACEHOLDER}/**"`, '
                "or set `symbol:` if all files hold one symbol."
            )


def _match_symbol_path(file: str, symbol_path: str) -> str:
    wildcards = {SYMBOL_PLACEHOLDER: "([^/]+)", "**/": "(?:.*/)?", "**": ".*", "*": "[^/]*?"}
    parts = re.split(f"({'|'.join(map(re.escape, wildcards))})", symbol_path)
    if match := re.fullmatch("".join(wildcards.get(part, re.escape(part)) for part in parts), file):
        return match[1]
    raise DataError(f"{file} does not match `symbol_path: {symbol_path}`. The pattern must cover the whole path.")


def _get_stem(path: Path) -> str:
    return _KRAKEN_MINUTES.sub("", _FILE_SUFFIXES.sub("", path.name, count=1)) or path.name


def _list_named_directories(path: Path) -> list[str]:
    """Return the directories of `path` that are not dates, intervals or `key=value` partitions, innermost first."""
    return [
        parent.name
        for parent in path.parents
        if parent.name.strip(".") and not re.match(r"[a-z_]+=", parent.name) and not _is_partition_name(parent.name)
    ]


def _normalize_dates(name: str) -> str:
    """Replace each date in `name` by a single token."""
    return _FULL_DATE.sub("20000101", name)


def _split_tokens(name: str) -> list[str]:
    return re.findall(r"[^-_ ]+", _normalize_dates(name))


def _is_partition_name(name: str) -> bool:
    return all(map(_PARTITION_TOKEN.fullmatch, _split_tokens(name)))


def _is_generic_name(name: str) -> bool:
    return all(_PARTITION_TOKEN.fullmatch(token) or _GENERIC_TOKEN.fullmatch(token) for token in _split_tokens(name))


def _is_generic_directory(name: str) -> bool:
    return _is_generic_name(name) and not name.isdecimal()


def _is_period(digits: str, span: tuple[int, int] | None) -> bool:
    """Return whether `digits` is a month like 202401, or a year that contains `span` to within 31 days."""
    if not re.fullmatch(_YEAR, digits):
        return bool(re.fullmatch(rf"{_YEAR}(0[1-9]|1[0-2])", digits))
    first_month = (int(digits) - 1970) * 12
    start = get_month_start(first_month) - 31 * DAY
    return span is not None and start <= span[0] and span[1] < get_month_start(first_month + 13)


def _extract_symbol(name: str) -> str:
    """Return `name` from its first ticker, or else from after a leading date, up to a date or an interval."""
    name = _normalize_dates(name)
    tokens = list(re.finditer(r"[^-_ ]+", name))
    starts = [
        token.start()
        for token in tokens
        if re.match(r"[\d^]*[A-Z][A-Z\d]", token[0]) and not _SUFFIX_TOKEN.fullmatch(token[0])
    ]
    if not starts and len(tokens) > 1 and re.fullmatch(rf"{_YEAR}\d{{4}}", tokens[0][0]):
        starts = [tokens[1].start()]
    start = starts[0] if starts else 0
    ends = (token.start() - 1 for token in tokens if token.start() > start and _SUFFIX_TOKEN.fullmatch(token[0]))
    return name[start : next(ends, None)]

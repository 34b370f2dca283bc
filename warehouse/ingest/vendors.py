"""Vendor file conventions: column name aliases, and the column order of headerless formats."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from purgeline.warehouse.errors import DataError

PRICE_COLUMNS = ("open", "high", "low", "close")
OHLCV_COLUMNS = (*PRICE_COLUMNS, "volume")
OPTIONAL_BAR_COLUMNS = ("quote_volume", "trades", "taker_buy_volume")
ADJUSTMENT_COLUMNS = ("price_factor", "volume_factor", "suspect", "adj_factor", "has_adjusted_close")

# The aliases are in the form that `normalize_column_name` returns. If a file has two, the one listed first is read.
_ALIASES = {
    "symbol": "symbol ticker sym pair instrument tickersymbol",
    "ts": "ts opentime unix unixtimestamp unixtime windowstart tsevent timestamp datetime starttime timeperiodstart "
    "gmttime utctime timeutc calctime fundingtime t localtime indexlevel0",
    "date": "date dtyyyymmdd tradedate exdate day",
    "time": "time timehhmmss",
    "open": "open openprice priceopen o 1open",
    "high": "high highprice pricehigh h 2high",
    "low": "low lowprice pricelow l 3low",
    "close": "close closeprice priceclose closelast c 4close last price",
    "volume": "volume basevolume volumetraded totalvolume tickvol tickvolume vol v 5volume 6volume",
    "quote_volume": "quotevolume quoteassetvolume quotevol turnover",
    "trades": "trades count tradecount tradescount numberoftrades numtrades transactions barcount n",
    "taker_buy_volume": "takerbuyvolume takerbuybaseassetvolume takerbuybasevolume takerbuybase",
    "adj_close": "adjclose adjustedclose closeadj closeadjusted 5adjustedclose",
    "contract": "contract contractname contractcode contractmonth deliverymonth expiry expiration",
    "funding_rate": "fundingrate lastfundingrate rate",
}
COLUMN_ALIASES = {name: aliases.split() for name, aliases in _ALIASES.items()}


@dataclass(frozen=True)
class HeaderlessLayout:
    """A headerless format. `pattern` matches a row's cells joined by `|`, and a column named `_` is ignored."""

    name: str
    pattern: str
    columns: str


HEADERLESS_LAYOUTS = (
    HeaderlessLayout(
        "Binance klines",
        r"(\d{13,16})(\|[^|]*){5}\|\d{13,16}(\|[^|]*){5}",
        "open_time open high low close volume _ quote_volume trades taker_buy_volume _ _",
    ),
    HeaderlessLayout("Binance funding", r"\d{13,16}\|\d\d?\|[^|]+", "ts _ funding_rate"),
    HeaderlessLayout("date, time, OHLCV", r"[^|]+\|(\d\d?:[^|]+)(\|[^|]*){5}", "date time open high low close volume"),
    HeaderlessLayout("Kraken OHLCVT", r"\d{10}(\|[^|]*){5}\|\d+", "open_time open high low close volume trades"),
    HeaderlessLayout("time, OHLCV", r"[^|]+(\|[^|]*){5}", "ts open high low close volume"),
    HeaderlessLayout("time, rate", r"[^|]+\|[^|]+", "ts funding_rate"),
)


def normalize_column_name(name: str) -> str:
    """Return `name` in lower case without punctuation, so that `<Open Time>`, `open_time` and `openTime` are equal."""
    return re.sub(r"[\W_]", "", name.lower())


def detect_headerless_layout(row: Sequence[str]) -> HeaderlessLayout | None:
    """Return the first known layout that matches the cells of `row`, or None."""
    return next(
        (layout for layout in HEADERLESS_LAYOUTS if re.fullmatch(layout.pattern, "|".join(row).rstrip("|"))), None
    )


def find_columns(
    file: str, header: Sequence[str], aliases_by_column: Mapping[str, Sequence[str]], overrides: Mapping[str, str]
) -> dict[str, int]:
    """Return the index in `header` of each column of `aliases_by_column` that is present.

    `overrides` is the user's mapping, by name or by one-based number. Raise a DataError that names `file` if an
    override is absent or a name is ambiguous.
    """
    normalized_header = [normalize_column_name(name) for name in header]
    column_indices = {}
    for name, source_name in overrides.items():
        if source_name in header:
            column_indices[name] = header.index(source_name)
        elif source_name.isdecimal() and 0 < int(source_name) <= len(header):
            column_indices[name] = int(source_name) - 1
        elif normalize_column_name(source_name) in normalized_header:
            column_indices[name] = normalized_header.index(normalize_column_name(source_name))
        else:
            raise DataError(f"{file} has no column {source_name!r}. It has: {', '.join(header[:20])}.")
    unassigned = ["" if index in column_indices.values() else name for index, name in enumerate(normalized_header)]
    for name, aliases in aliases_by_column.items():
        if name not in column_indices and (
            alias := next((candidate for candidate in aliases if candidate in unassigned), None)
        ):
            if unassigned.count(alias) > 1:
                raise DataError(
                    f"{file} has {unassigned.count(alias)} columns named {header[unassigned.index(alias)]!r}. "
                    f"Give each symbol rows of its own, or choose one by its number under `columns:`."
                )
            column_indices[name] = unassigned.index(alias)
    return column_indices


def find_currency_volume_columns(header: Sequence[str], pair: str) -> dict[str, int]:
    """Return the indices of the volume columns that `header` names after the currencies of `pair`.

    For BTC/USDT, `Volume BTC` is the volume and `Volume USDT` the quote volume, in either order.
    """
    currencies = {
        normalize_column_name(name).removeprefix("volume"): index
        for index, name in enumerate(header)
        if "volume" in normalize_column_name(name)
    }
    for base, index in currencies.items():
        if (
            base
            and normalize_column_name(pair).startswith(base)
            and (quote := normalize_column_name(pair).removeprefix(base)) in currencies
        ):
            return {"volume": index, "quote_volume": currencies[quote]}
    return {}

"""A seeded market simulator with realistic stylized facts, and no predictable direction unless a signal is injected."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
from pydantic import Field
from scipy.signal import lfilter

from purgeline.warehouse.arrays import Floats, make_text_column, to_time_column
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.calendars.settings import ALWAYS_OPEN
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.settings import Duration, Instant, Settings
from purgeline.warehouse.timestamps import DAY, HOUR, to_microseconds


class Market(Settings):
    """Simulation parameters. Symbols are named SIM1, SIM2 and so on, so that they are not mistaken for real data."""

    symbols: int = Field(2, ge=1)
    first_symbol: int = Field(1, ge=1)
    interval: Duration = timedelta(minutes=15)
    calendar: str = ALWAYS_OPEN
    start: Instant = datetime(2024, 1, 1, tzinfo=UTC)
    days: int = Field(365, ge=1)
    seed: int = 0
    daily_volatility: float = 0.025
    tail: float = Field(5, gt=2, description="Degrees of freedom of the Student-t shocks")
    correlation: float = Field(0.5, ge=0, le=1, description="Between any two symbols' shocks")
    outages: float = Field(6, ge=0, description="A year, for each symbol; each removes up to 12 bars")
    signal: float = Field(0, gt=-1, lt=1, description="Correlation of a shock with the sum of the last `memory`")
    memory: int = Field(1, ge=1)


def simulate(market: Market) -> Iterator[pl.DataFrame]:
    """Yield the bars of each symbol of `market`, with the columns `symbol, ts, open, high, low, close, volume`."""
    calendar = Dataset(files=(), interval=market.interval, calendar=market.calendar).trading_calendar
    slot_range = calendar.get_slot_range(
        to_microseconds(market.start), to_microseconds(market.start) + market.days * DAY
    )
    slots = np.arange(slot_range.start, slot_range.stop)
    market_rng = np.random.default_rng([market.seed, 0])
    common_shocks = market_rng.standard_normal(len(slots))
    fat_tails = np.sqrt((market.tail - 2) / market_rng.chisquare(market.tail, len(slots)))
    regime = _simulate_ar1(market_rng, len(slots), 5 * calendar.slots_per_day)
    seasonality = 0.3 * np.cos(2 * np.pi * calendar.get_session_offsets(slots) / calendar.slots_per_day)
    for symbol_number in range(market.first_symbol, market.first_symbol + market.symbols):
        rng = np.random.default_rng([market.seed, symbol_number])
        idiosyncratic_shocks = rng.standard_normal(len(slots))
        shocks = fat_tails * (
            np.sqrt(market.correlation) * common_shocks + np.sqrt(1 - market.correlation) * idiosyncratic_shocks
        )
        activity = np.exp(
            0.4 * regime + 0.25 * _simulate_ar1(rng, len(slots), calendar.slots_per_day / 4) + seasonality
        )
        scale = market.daily_volatility / np.sqrt(calendar.slots_per_day) * activity / 1.3
        returns = scale * _inject_signal(shocks, market)
        close = 100 * np.exp(np.cumsum(returns))
        open_prices = np.concatenate([[100], close[:-1]])
        bars = {
            "symbol": make_text_column(f"SIM{symbol_number}", len(slots)),
            "ts": to_time_column(calendar.get_open_times(slots)),
            "open": open_prices,
            "high": np.maximum(
                open_prices * np.exp(_sample_bridge_maximum(rng, returns, scale)), np.maximum(open_prices, close)
            ),
            "low": np.minimum(
                open_prices * np.exp(-_sample_bridge_maximum(rng, -returns, scale)), np.minimum(open_prices, close)
            ),
            "close": close,
            "volume": np.round(1000 * activity * (1 + np.abs(shocks)) * rng.lognormal(0, 0.4, len(slots)), 2),
        }
        yield pl.DataFrame(bars).filter(_sample_uptime_mask(rng, len(slots), market, calendar))


def simulate_funding(market: Market) -> pl.DataFrame:
    """Return `symbol, ts, funding_rate` for `market`, settled every eight hours and independent of the returns."""
    settlement_times = to_microseconds(market.start) + 8 * HOUR * np.arange(3 * market.days)
    rng = np.random.default_rng([market.seed, 0, 1])
    return pl.concat(
        pl.DataFrame(
            {
                "symbol": make_text_column(f"SIM{symbol_number}", len(settlement_times)),
                "ts": to_time_column(settlement_times),
                "funding_rate": 1e-4 * (1 + _simulate_ar1(rng, len(settlement_times), 20)),
            }
        )
        for symbol_number in range(market.first_symbol, market.first_symbol + market.symbols)
    )


def write_market(market: Market, output_directory: Path) -> None:
    """Write one Parquet file of bars per symbol of `market` to `output_directory`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for bars in simulate(market):
        bars.write_parquet(output_directory / f"{bars[0, 'symbol']}.parquet")


def _simulate_ar1(rng: np.random.Generator, length: int, half_life: float) -> Floats:
    """Return a stationary AR(1) path with unit variance, of `length` steps and with `half_life` in steps."""
    persistence = 0.5 ** (1 / half_life)
    path: Floats = lfilter(
        [np.sqrt(1 - persistence**2)], [1, -persistence], rng.standard_normal(length), zi=[rng.normal()]
    )[0]
    return path


def _inject_signal(shocks: Floats, market: Market) -> Floats:
    """Return `shocks` with the autocorrelation that `market.signal` and `market.memory` specify."""
    lag_weights = np.full(market.memory, market.signal / np.sqrt(market.memory))
    filtered_shocks: Floats = lfilter([np.sqrt(1 - market.signal**2), *lag_weights], [1], shocks)
    return filtered_shocks


def _sample_bridge_maximum(rng: np.random.Generator, end: Floats, scale: Floats) -> Floats:
    """Sample the maximum of a Brownian bridge from 0 to `end` with volatility `scale`."""
    return (end + np.sqrt(end**2 + 2 * scale**2 * rng.exponential(size=len(end)))) / 2


def _sample_uptime_mask(rng: np.random.Generator, slot_count: int, market: Market, calendar: Calendar) -> pl.Series:
    """Return a mask of `slot_count` slots that is false during random outages."""
    is_online = np.ones(slot_count, dtype=bool)
    for start in rng.integers(1, slot_count + 1, rng.poisson(market.outages * market.days / 365)):
        is_online[start : start + rng.integers(1, min(12, calendar.slots_per_day) + 1)] = False
    return pl.Series(is_online)

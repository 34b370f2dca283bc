"""A client of Binance's public market data endpoints that observes their rate limits."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from urllib.parse import quote, urlsplit

import requests
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from purgeline.warehouse.downloads.series import Series, TimeRange
from purgeline.warehouse.http_retry import call_with_retries
from purgeline.warehouse.store.atomic import read_file, write_file
from purgeline.warehouse.timestamps import SECOND, format_timestamp

RETRY_DELAYS_SECONDS = (0.5, 2, 6)
_TIMEOUT_SECONDS = 30
_MAX_WAIT_SECONDS = 65
_MAX_WEIGHT_SHARE = 0.9
_DEFAULT_RETRY_AFTER_SECONDS: dict[int, int] = {HTTPStatus.TOO_MANY_REQUESTS: 60, HTTPStatus.IM_A_TEAPOT: 120}
_STATUS_CAUSES: dict[int, str] = {
    HTTPStatus.IM_A_TEAPOT: ": this IP address is temporarily banned for exceeding the rate limit",
    HTTPStatus.UNAVAILABLE_FOR_LEGAL_REASONS: ": Binance does not serve this region",
}
# A kline can still change just after its close, until the last trades have reached the API's database.
_SETTLEMENT_DELAY = 2 * SECOND


@dataclass(frozen=True)
class _Endpoint:
    """An endpoint. `spacing_seconds` between requests uses half of its documented rate limit."""

    path: str
    page_size: int
    spacing_seconds: float


# Weight 2 of 6,000 a minute on spot, and 5 of 2,400 on USD-M. Funding allows 500 requests in five minutes.
_KLINES_ENDPOINTS = {"spot": _Endpoint("/api/v3/klines", 1000, 0.04), "um": _Endpoint("/fapi/v1/klines", 1000, 0.25)}
_FUNDING_ENDPOINT = _Endpoint("/fapi/v1/fundingRate", 200, 1.2)
_TIME_PATHS = {"spot": "/api/v3/time", "um": "/fapi/v1/time"}
_WEIGHT_LIMITS_PER_MINUTE = {"spot": 6000, "um": 2400}


class _ServerTime(BaseModel):
    milliseconds: int = Field(alias="serverTime")


class _FundingRate(BaseModel):
    milliseconds: int = Field(alias="fundingTime")
    rate: str = Field(alias="fundingRate", pattern=r"^[-+.\deE]+$")


_SERVER_TIME = TypeAdapter(_ServerTime)
_FUNDING_PAGE = TypeAdapter(list[_FundingRate])
_KLINES_PAGE = TypeAdapter(list[tuple[int, str, str, str, str, str, int, str, int, str, str, str]])


@dataclass(frozen=True)
class RestRow:
    """A row as a CSV `line` of the values that the server sent, with its `timestamp` in microseconds."""

    timestamp: int
    line: str


class RestRequestError(Exception):
    """The server rejected the parameters of one request, such as a delisted symbol."""


class RestUnavailableError(Exception):
    """The server is unreachable, or refuses this client, so no further request should be sent."""


class RestClient:
    """Requests the rows of `market` from `base_url`. A `Retry-After` outlives the process in `state_directory`."""

    def __init__(self, session: requests.Session, base_url: str, market: str, state_directory: Path) -> None:
        self.session = session
        self.base_url = base_url.rstrip("/")
        self.market = market
        self._retry_time_path = state_directory / f".retry-after-{quote(urlsplit(base_url).netloc, safe='')}"
        self._next_request_time = 0.0
        self._server_timestamp: int | None = None

    def iter_rows(self, series: Series, time_range: TimeRange) -> Iterator[RestRow]:
        """Yield the rows of `series` in `time_range`, except klines that are unfinished by the server's clock."""
        endpoint = _KLINES_ENDPOINTS[self.market] if series.interval else _FUNDING_ENDPOINT
        start, end = time_range
        parameters: dict[str, str | int] = {"symbol": series.symbol, "limit": endpoint.page_size}
        if series.interval:
            parameters["interval"] = series.interval
            settled_until = self._get_server_timestamp() - _SETTLEMENT_DELAY
            end = min(end, settled_until - settled_until % series.min_step)
        while start < end:
            page = self._get_page(endpoint, parameters | {"startTime": start // 1000, "endTime": (end - 1) // 1000})
            rows = [row for row in page if start <= row.timestamp < end]
            yield from rows
            if not rows or len(page) < endpoint.page_size:
                return
            start = rows[-1].timestamp + 1000

    def _get_server_timestamp(self) -> int:
        """Return the server's time at the first call, which precedes every request for klines."""
        if self._server_timestamp is None:
            self._server_timestamp = self._get_json(_TIME_PATHS[self.market], {}, _SERVER_TIME, 0).milliseconds * 1000
        return self._server_timestamp

    def _get_page(self, endpoint: _Endpoint, parameters: Mapping[str, str | int]) -> list[RestRow]:
        if endpoint is _FUNDING_ENDPOINT:
            rates = self._get_json(endpoint.path, parameters, _FUNDING_PAGE, endpoint.spacing_seconds)
            return [RestRow(rate.milliseconds * 1000, f"{rate.milliseconds},{rate.rate}") for rate in rates]
        klines = self._get_json(endpoint.path, parameters, _KLINES_PAGE, endpoint.spacing_seconds)
        return [RestRow(kline[0] * 1000, ",".join(map(str, kline))) for kline in klines]

    def _get_json[Body](
        self, path: str, parameters: Mapping[str, str | int], schema: TypeAdapter[Body], spacing_seconds: float
    ) -> Body:
        url = self.base_url + path
        try:
            response = call_with_retries(lambda: self._send(url, parameters, spacing_seconds), RETRY_DELAYS_SECONDS)
            return schema.validate_json(response.content)
        except ValidationError as error:
            raise RestUnavailableError(f"{url} returned a body that is not in the documented format.") from error
        except requests.RequestException as error:
            if error.response is None:
                raise RestUnavailableError(f"{url} cannot be reached.") from error
            status = error.response.status_code
            if status == HTTPStatus.BAD_REQUEST:
                raise RestRequestError(f"{url} returned HTTP 400: {error.response.text[:200]!r}.") from error
            cause = _STATUS_CAUSES.get(status, "")
            raise RestUnavailableError(f"{url} returned HTTP {status}{cause}.") from error

    def _send(self, url: str, parameters: Mapping[str, str | int], spacing_seconds: float) -> requests.Response:
        self._wait_for_rate_limit()
        response = self.session.get(url, params=parameters, timeout=_TIMEOUT_SECONDS)
        now = time.time()
        self._next_request_time = now + spacing_seconds
        # The weight is counted per IP address and clock minute, so it includes that of other programs.
        used_weight = _parse_header(response, "X-MBX-USED-WEIGHT-1M", default=0)
        if used_weight >= _MAX_WEIGHT_SHARE * _WEIGHT_LIMITS_PER_MINUTE[self.market]:
            self._next_request_time = now - now % 60 + 61
        if default_seconds := _DEFAULT_RETRY_AFTER_SECONDS.get(response.status_code):
            retry_time = math.ceil(now + _parse_header(response, "Retry-After", default_seconds))
            write_file(self._retry_time_path, str(retry_time))
        response.raise_for_status()
        return response

    def _wait_for_rate_limit(self) -> None:
        """Sleep until the next request is allowed. Raise RestUnavailableError if `Retry-After` is too long for that."""
        content = read_file(self._retry_time_path) or b""
        retry_time = int(content) if content.isdigit() else 0
        if retry_time - time.time() > _MAX_WAIT_SECONDS:
            raise RestUnavailableError(
                f"{self.base_url} rate-limited this IP address until {format_timestamp(retry_time * SECOND)} UTC."
            )
        time.sleep(max(0, max(retry_time, self._next_request_time) - time.time()))


def _parse_header(response: requests.Response, name: str, default: int) -> int:
    value = response.headers.get(name, "")
    return int(value) if value.isdecimal() else default

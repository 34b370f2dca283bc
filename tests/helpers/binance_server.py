"""A loopback server with the layout of Binance's archive and its public REST endpoints."""

import hashlib
import io
import json
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from helpers.builders import build_assets, configure_workspace, parse_utc
from purgeline.warehouse.timestamps import parse_duration, to_microseconds

_MAX_PAGE_SIZES = {"/api/v3/klines": 1000, "/fapi/v1/klines": 1500, "/fapi/v1/fundingRate": 1000}


def to_milliseconds(time):
    return to_microseconds(parse_utc(time)) // 1000


def make_klines(start, end, interval="1h", close=100):
    """Return a kline in the REST format for each `interval` from `start` up to `end`."""
    step = to_microseconds(parse_duration(interval)) // 1000
    return [
        [ms, *[f"{close}.00"] * 4, "5.0", ms + step - 1, "500.0", 3, "2.0", "200.0", "0"]
        for ms in range(to_milliseconds(start), to_milliseconds(end), step)
    ]


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        fault = (self.server.faults.get(url.path) or [None]).pop(0)
        if url.path.startswith("/data/"):
            self._serve_file(fault)
        else:
            self._serve_rest(url.path, dict(parse_qsl(url.query)), fault)

    def _serve_file(self, fault):
        range_header = self.headers["Range"]
        self.server.requests.append((self.path, range_header))
        body = self.server.files.get(self.path)
        status = fault if isinstance(fault, int) else 404 if body is None else 206 if range_header else 200
        body = body[int(range_header[6:-1]) if range_header else 0 :] if status < 300 else b""
        self._send_headers(status, {"Content-Length": len(body)})
        self.wfile.write({"truncated": body[: len(body) // 2], "corrupted": body[::-1]}.get(fault, body))

    def _serve_rest(self, path, query, fault):
        """Respond to a REST request. A `fault` is a status code and headers."""
        server = self.server
        server.rest_requests.append((path, query))
        status, headers = fault or (200, {})
        if path.endswith("/time"):
            content = {"serverTime": to_milliseconds(server.server_time or server.now)}
        else:
            assert int(query["limit"]) <= _MAX_PAGE_SIZES[path]
            rates = {ms: {"fundingTime": ms, "fundingRate": rate} for ms, rate in server.funding_rates.items()}
            rows = rates if path.endswith("fundingRate") else {kline[0]: kline for kline in server.klines}
            content = [row for ms, row in rows.items() if int(query["startTime"]) <= ms <= int(query["endTime"])]
            content = content[: int(query["limit"])]
        body = json.dumps(content if status == 200 else {"code": -1, "msg": "Refused."}).encode()
        self._send_headers(status, headers | {"Content-Length": len(body)})
        self.wfile.write(body)

    def _send_headers(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *arguments):
        pass


class FakeBinanceServer(ThreadingHTTPServer):
    """`now` is the client's time, and `server_time` the server's, if it differs."""

    request_queue_size = 32

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.now = "2024-04-03 12:00"
        self.server_time = None
        self.files = {}
        self.klines = []
        self.funding_rates = {}
        self.faults = {}
        self.requests = []
        self.rest_requests = []

    def add_file(self, path, content):
        self.files[path] = content
        self.files[f"{path}.CHECKSUM"] = f"{hashlib.sha256(content).hexdigest()}  rows.zip".encode()
        return path

    def add_zip(self, path, text, padding=b""):
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            archive.writestr("rows.csv", text)
            archive.comment = padding
        return self.add_file(path, content.getvalue())

    def add_klines(self, date, klines, interval="1h", market="spot", **options):
        """Add the monthly or daily file of `date` with `klines`, and return its URL path."""
        frequency = "daily" if len(date) > 7 else "monthly"
        path = f"/data/{market}/{frequency}/klines/BTCUSDT/{interval}/BTCUSDT-{interval}-{date}.zip"
        return self.add_zip(path, "".join(",".join(map(str, kline)) + "\n" for kline in klines), **options)

    def add_bars(self, date, close=100, **options):
        """Add a file with one daily bar, on the first day of the period `date`, and return its URL path."""
        day = f"{date}-01"[:10]
        return self.add_klines(date, make_klines(day, f"{day} 01:00", "1d", close), "1d", **options)

    def add_funding(self, month, rates):
        """Add the funding file of `month` with `rates` by timestamp in milliseconds, and return its URL path."""
        lines = ["calc_time,funding_interval_hours,last_funding_rate", *(f"{ms},8,{rates[ms]}" for ms in rates)]
        path = f"/data/futures/um/monthly/fundingRate/BTCUSDT/BTCUSDT-fundingRate-{month}.zip"
        return self.add_zip(path, "\n".join(lines) + "\n")

    def list_downloads(self):
        return [request for request in self.requests if request[0].endswith(".zip")]

    def download_dataset(self, root, **settings):
        """Build the dataset `d` in `root` from this server, and return the workspace."""
        dataset = {"source": "binance", "symbols": "BTCUSDT", "interval": "1d", "since": "2024-01-01"}
        dataset |= {"until": "2024-03-01", "archive_url": self.url, "rest_url": self.url} | settings
        workspace = configure_workspace(root, datasets={"d": dataset})
        self.requests.clear()
        self.rest_requests.clear()
        build_assets(workspace)
        return workspace

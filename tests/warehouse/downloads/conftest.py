import threading
from types import SimpleNamespace

import pytest

from helpers.binance_server import FakeBinanceServer, to_milliseconds
from purgeline.assets.steps.dataset import as_of_tables, files
from purgeline.warehouse.downloads import binance, fetch, rest_client


@pytest.fixture
def server(monkeypatch):
    """A server that also stands in for the default REST hosts. `sleeps` records the REST client's simulated waits."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for module in (fetch, rest_client):
        monkeypatch.setattr(module, "RETRY_DELAYS_SECONDS", (0, 0))
    with FakeBinanceServer() as server:
        server.sleeps = []
        clock = SimpleNamespace(
            time=lambda: to_milliseconds(server.now) / 1000 + sum(server.sleeps), sleep=server.sleeps.append
        )
        monkeypatch.setattr(rest_client, "time", clock)
        monkeypatch.setattr(binance, "_DEFAULT_REST_URLS", {"spot": server.url, "um": server.url})
        for module in (files, as_of_tables):
            monkeypatch.setattr(module, "get_current_timestamp", lambda: to_milliseconds(server.now) * 1000)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()

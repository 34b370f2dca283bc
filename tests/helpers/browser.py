"""Helpers that launch Chromium and serve the explorer on a free port."""

import re
import shutil
import socket
import threading
from contextlib import contextmanager

import pytest
import uvicorn
from playwright.sync_api import sync_playwright

from purgeline.explorer.app import create_explorer_app

_BROWSER_PATH = shutil.which("chromium") or shutil.which("google-chrome")
_OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]

needs_chromium = pytest.mark.skipif(not _BROWSER_PATH, reason="Chromium is not installed")


@contextmanager
def open_chromium_page(**options):
    """Yield a browser page that can reach only the loopback address."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=_BROWSER_PATH, args=_OFFLINE_FLAGS).new_page(**options)
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
        yield page


@contextmanager
def serve_explorer(root):
    """Serve the explorer for the workspace at `root`, and yield its URL."""
    server = uvicorn.Server(uvicorn.Config(create_explorer_app(root), log_level="warning", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()

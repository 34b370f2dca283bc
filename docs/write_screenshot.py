"""Regenerate explorer.png from simulated data: `python docs/write_screenshot.py`. It needs Chromium."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

DOCS = Path(__file__).parent
sys.path.insert(0, str(DOCS.parent / "tests"))

from helpers.browser import open_chromium_page, serve_explorer  # noqa: E402
from helpers.builders import build_assets, create_simulated_workspace  # noqa: E402
from purgeline.explorer.rendering import build_url  # noqa: E402
from purgeline.warehouse.simulation.market import Market  # noqa: E402

WIDEST_INTERVAL_QUERY = """
    SELECT origin FROM lab.predictions WHERE model = 'lightgbm' AND horizon = 16 ORDER BY q95 - q05 DESC LIMIT 1"""

with TemporaryDirectory() as directory:
    lab = create_simulated_workspace(
        Path(directory), Market(days=120, symbols=1), models=["vol-table", "lightgbm"], stride=2
    )
    build_assets(lab)
    page_path = build_url(
        "studies", "lab", "trace", model="lightgbm", symbol="SIM1", origin=lab.sql(WIDEST_INTERVAL_QUERY).item()
    )
    with serve_explorer(lab.root) as address, open_chromium_page(viewport={"width": 1180, "height": 987}) as page:
        page.goto(address + page_path)
        page.screenshot(path=DOCS / "explorer.png")

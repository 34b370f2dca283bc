"""`purgeline ui` in a real browser."""

import socket
import subprocess
import sys
from contextlib import ExitStack

import dagster as dg
import pytest
import yaml
from playwright.sync_api import expect

from helpers.browser import needs_chromium, open_chromium_page
from helpers.builders import configure_workspace, create_simulated_workspace
from purgeline.resources.dagster_instance import open_instance

pytestmark = pytest.mark.slow

TIMEOUT_MS = 180_000


def find_free_ports(*names):
    with ExitStack() as stack:
        return {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}


@needs_chromium
def test_materialize_all_then_follow_the_links_to_mlflow_and_the_explorer(tmp_path):
    create_simulated_workspace(tmp_path)
    ports = find_free_ports("dagster", "mlflow", "explorer")
    workspace = configure_workspace(tmp_path, **yaml.safe_load((tmp_path / "purgeline.yaml").read_text()), ports=ports)
    workspace.run("sim/bars")
    with open_instance(tmp_path) as instance:
        (cli_run_id,) = instance.get_run_ids()
        for _ in range(10):
            instance.add_run(dg.DagsterRun("killed", status=dg.DagsterRunStatus.STARTED))

    servers = subprocess.Popen(
        [sys.executable, "-m", "purgeline", "ui"], cwd=tmp_path, stdout=subprocess.PIPE, text=True
    )
    try:
        urls = dict(servers.stdout.readline().split() for _ in ports)
        with open_chromium_page() as page:
            page.set_default_timeout(TIMEOUT_MS)
            page.goto(f"{urls['Dagster']}/runs")
            page.get_by_text(cli_run_id[:8]).first.wait_for()

            page.goto(f"{urls['Dagster']}/asset-groups")
            page.get_by_role("button", name="Materialize all").click()
            page.get_by_text("Launched run").wait_for()
            page.goto(f"{urls['Dagster']}/runs")
            expect(page.get_by_text("Success", exact=True)).to_have_count(2, timeout=TIMEOUT_MS)
            assert workspace.report("lab").outdated is None

            page.goto(f"{urls['Dagster']}/assets/lab/metrics")
            links = [page.locator(f"a[href^='{urls[name]}']").first for name in ("MLflow", "Explorer")]
            mlflow_url, explorer_url = [link.get_attribute("href") for link in links]
            page.goto(mlflow_url)
            page.get_by_text("lab/metrics").first.wait_for()
            page.goto(explorer_url)
            page.get_by_role("heading", name="Validation leaderboard").wait_for()
    finally:
        servers.terminate()
        servers.communicate(timeout=60)
    for port in ports.values():
        with socket.socket() as probe:
            assert probe.connect_ex(("127.0.0.1", port)) != 0

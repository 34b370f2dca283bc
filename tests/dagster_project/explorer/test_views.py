"""The explorer's pages, escaping and error responses."""

import re
import shutil
from collections import Counter
from html.parser import HTMLParser
from urllib.parse import parse_qs, urlsplit

import pytest
from starlette.testclient import TestClient

from helpers.builders import build_assets, configure_workspace
from helpers.special_characters import FILES, REASON, SECTORS, SYMBOLS, make_special_character_settings
from purgeline.explorer.app import create_explorer_app
from purgeline.explorer.rendering import build_url


class ParsedPage(HTMLParser):
    def __init__(self, response):
        super().__init__()
        self.tags = set()
        self.links = []
        self.words = []
        self.feed(response.text)
        self.text = re.sub(r"\s+", " ", " ".join(self.words))

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}
        self.links += [value for name, value in attributes if name in ("href", "src") and value.startswith("/")]

    def handle_data(self, data):
        self.words.append(data)


def snapshot_mtimes(root):
    return {path: path.stat().st_mtime_ns for path in root.rglob("*")}


def get_sample_origin(lab, role):
    return lab.sql(f"SELECT origin FROM lab.splits WHERE role = '{role}' ORDER BY ALL LIMIT 1 OFFSET 9").item()


def test_every_link_type_resolves_to_a_page_with_escaped_user_text(lab, client):
    before = snapshot_mtimes(lab.root)
    pending = ["/"]
    seen = set()
    kinds = Counter()
    text = ""
    while pending:
        page_url = pending.pop(0)
        parts = urlsplit(page_url)
        query = parse_qs(parts.query)
        kind = parts.path, *sorted(query), *(query.get(name, [""])[0] for name in ("table", "role", "symbol", "file"))
        if page_url in seen or kinds[kind]:
            continue
        seen.add(page_url)
        kinds[kind] += 1
        response = client.get(page_url)
        assert response.status_code == 200, (page_url, ParsedPage(response).text)
        assert "default-src 'none'" in response.headers["content-security-policy"]
        if "html" in response.headers["content-type"]:
            page = ParsedPage(response)
            assert not page.tags & {"x-evil", "onclick"}, page_url
            pending += page.links
            text += page.text
    views = {re.sub("/(models|figures)/.*", r"/\1", path).rpartition("/")[2] for path, *_ in kinds}
    assert views >= {
        *["lab", "report", "models", "metric", "trace", "bar", "live", "columns", "runs", "compare", "sim", "source"]
    }
    for supplied in (*SYMBOLS, *FILES, *SECTORS, REASON):
        assert supplied in text
    assert snapshot_mtimes(lab.root) == before


def test_a_metrics_first_row_is_the_worst(lab, client):
    losses = (
        f"greatest({level} * (value - q{level * 100:02.0f}), ({level} - 1) * (value - q{level * 100:02.0f}))"
        for level in (0.05, 0.25, 0.5, 0.75, 0.95)
    )
    symbol, origin = lab.sql(f"""
        SELECT symbol, origin FROM lab.predictions JOIN lab.labels USING (symbol, origin, target, horizon)
        WHERE model = 'table' AND role = 'validation' AND horizon = 4
        ORDER BY {" + ".join(losses)} DESC NULLS LAST""").row(0)
    page = ParsedPage(client.get(build_url("studies", "lab", "metric", model="table", metric="pinball", horizon=4)))
    first = next(link for link in page.links if "/trace" in link)
    assert first == build_url("studies", "lab", "trace", model="table", symbol=symbol, origin=origin, fold=0)


def test_the_holdout_shows_only_for_the_model_that_it_is_open_for(lab, client):
    views = [
        lambda model: build_url(
            "studies", "lab", "trace", model=model, symbol=SYMBOLS[0], origin=get_sample_origin(lab, "holdout")
        ),
        lambda model: build_url("studies", "lab", "metric", model=model, metric="pinball", role="holdout"),
        lambda model: build_url("studies", "lab", "models", model, role="holdout"),
    ]
    for view in views:
        assert [client.get(view(model)).status_code for model in ("table", "other")] == [200, 404]
    readers = ParsedPage(
        client.get(build_url("studies", "lab", "bar", symbol=SYMBOLS[0], ts=get_sample_origin(lab, "holdout")))
    ).text
    assert "table holdout" in readers
    assert "other holdout" not in readers


def test_two_runs_are_compared_by_their_settings_and_files(client):
    text = ParsedPage(client.get("/compare?a=lab/1&b=lab/2")).text
    assert "They differ in 1 setting, 2 source files." in text
    assert "models.table.params.buckets 2 3" in text
    assert "models/table values" in text
    assert "models/other" not in text
    assert "They differ in nothing." in ParsedPage(client.get("/compare?a=lab/2&b=lab/2")).text


def test_selecting_a_column_shows_only_its_lineage(client):
    text = ParsedPage(client.get("/studies/lab/columns?column=features/awkward")).text
    assert " close " in text
    assert " table " in text
    assert " other " not in text


@pytest.mark.parametrize(
    ("page_url", "message"),
    [
        ("/nowhere", "no page at this address"),
        ("/studies/lap", "Did you mean 'lab'?"),
        ("/studies/lab/models/tabel", "Did you mean 'table'?"),
        ("/studies/lab/metric?model=table", "lacks the parameter metric"),
        ("/studies/lab/metric?model=table&metric=pinball&page=x", "must be an integer"),
        ("/studies/lab/metric?model=table&metric=pinball' OR 1=1", "pinball' OR 1=1"),
        (
            build_url("studies", "lab", "trace", model="table", symbol=SYMBOLS[0], origin="<x-evil>"),
            "'<x-evil>' is not a time",
        ),
        (
            build_url("studies", "lab", "trace", model="table", symbol=SYMBOLS[0], origin="2024-01-03"),
            "its role is fit",
        ),
        ("/studies/lab/figures/..%5Cblock.json", "is unknown"),
        ("/datasets/sim/source?file=../purgeline.yaml&row=1", "../purgeline.yaml"),
        ("/datasets/sim/source?file=mine.py&row=1", "mine.py"),
        ("/compare?a=../runs/lab/1&b=lab/2", "is unknown"),
    ],
)
def test_an_invalid_url_returns_404_with_the_cause_and_navigation_links(client, page_url, message):
    response = client.get(page_url)
    page = ParsedPage(response)
    assert response.status_code == 404
    assert message in page.text
    assert "/studies/lab" in page.links
    assert "x-evil" not in page.tags


def test_only_get_requests_to_allowed_hosts_are_served(lab, client):
    assert client.post("/studies/lab").status_code == 405
    assert client.get("/", headers={"host": "localhost:8050"}).status_code == 200
    assert client.get("/", headers={"host": "other.invalid"}).status_code == 400
    assert (
        TestClient(create_explorer_app(lab.root, ["other.invalid"]), "http://other.invalid").get("/").status_code == 200
    )


@pytest.mark.parametrize(
    ("key", "view"),
    [
        ("sim/bars", "/datasets/sim"),
        ("lab/metrics", "/studies/lab"),
        ("lab/features", "/studies/lab/columns"),
        ("lab/models/table", "/studies/lab/models/table"),
        ("lab/forecasts", "/studies/lab/live"),
    ],
)
def test_a_dagster_asset_link_redirects_to_its_page(client, key, view):
    assert client.get(f"/assets/{key}", follow_redirects=False).headers["location"] == view


def test_the_forecast_from_the_last_bar_of_the_studys_own_holdout_is_shown(client):
    last_page = ParsedPage(client.get(build_url("studies", "lab", "live", symbol=SYMBOLS[0], page=10)))
    first = [link for link in last_page.links if "/trace" in link][-1]
    assert "origin=2024-02-20T00:00" in first
    assert client.get(first).status_code == 200


def test_an_issued_forecast_that_a_later_holdout_covers_is_not_shown(lab, tmp_path):
    root = shutil.copytree(lab.root, tmp_path / "copy")
    later = make_special_character_settings(3)
    client = TestClient(create_explorer_app(root), "http://127.0.0.1")
    newest = next(link for link in ParsedPage(client.get("/studies/lab/live")).links if "/trace" in link)
    assert "origin=2024-03-01T00:00" in newest
    later["studies"]["later"] = later["studies"]["lab"] | {
        "split": {"validation": "2024-02-01", "holdout": "2024-02-25"}
    }
    build_assets(configure_workspace(root, **later), "later/splits")
    shown = next(link for link in ParsedPage(client.get("/studies/lab/live")).links if "/trace" in link)
    assert "origin=2024-02-24T22:00" in shown
    assert client.get(newest).status_code == 404


def test_pages_reflect_workspace_changes_without_a_restart(lab, tmp_path):
    root = shutil.copytree(lab.root, tmp_path / "copy")
    client = TestClient(create_explorer_app(root), "http://127.0.0.1")
    version = client.get("/version").text
    assert "Out of date" not in client.get("/studies/lab").text
    changed = make_special_character_settings(3)
    changed["studies"]["lab"]["models"][1]["name"] = "renamed"
    workspace = configure_workspace(root, **changed)
    assert "Out of date" in client.get("/studies/lab").text
    build_assets(workspace, "lab/report")
    assert "renamed" in client.get("/studies/lab").text
    assert client.get("/version").text != version

    shutil.rmtree(root / ".purgeline")
    assert "No report yet" in client.get("/").text
    assert "purgeline run lab" in client.get("/studies/lab").text
    (root / "purgeline.yaml").write_text("datasets: [")
    assert "not valid YAML" in client.get("/").text

"""The explorer in a real browser."""

import csv
import hashlib
import os

from helpers.browser import needs_chromium, open_chromium_page, serve_explorer


@needs_chromium
def test_clicks_lead_from_a_leaderboard_to_a_row_of_the_file(lab):
    with serve_explorer(lab.root) as base_url, open_chromium_page() as page:
        console_messages = []
        page.on("console", lambda message: console_messages.append(message.text))
        page.goto(base_url)
        page.get_by_role("link", name="lab", exact=True).click()
        page.get_by_role("row").filter(has_text="table").first.get_by_role("link").nth(1).click()
        _, origin, symbol, *_ = page.locator("tbody tr").first.locator("td").all_text_contents()
        page.get_by_role("link", name=origin).first.click()
        assert page.locator("h1").text_content().startswith(f"{symbol} at {origin} UTC")

        page.locator(".chart a").nth(-5).click()
        bar_url = page.url
        page.locator(".sources a").click()
        title = page.locator("h1").text_content()
        cell_texts = page.locator("tr.chosen td").all_text_contents()
        displayed_sha256 = page.locator("dd code").text_content()
        page.goto(bar_url)
        assert origin in page.get_by_role("row").filter(has_text="input").first.text_content()

        notice = page.get_by_text("A run has published")
        assert notice.is_hidden()
        os.utime(lab.root / ".purgeline" / "runs" / "lab")
        notice.wait_for()
    assert console_messages == []

    number, file = title.removeprefix("Row ").split(" of ", 1)
    with (lab.root / file).open(newline="") as lines:
        header, *rows = csv.reader(lines)
    row = dict(zip(header, rows[int(number.replace(",", "")) - 2], strict=True))
    assert cell_texts[1:3] == [symbol, row["ts"][:16].replace("T", " ")]
    assert list(map(float, cell_texts[3:8])) == [
        float(row[name]) for name in ("open", "high", "low", "close", "volume")
    ]
    assert displayed_sha256 == hashlib.sha256((lab.root / file).read_bytes()).hexdigest()

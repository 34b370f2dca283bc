from pathlib import Path

import pytest

from helpers.service_processes import allocate_free_ports, serve_mock_webhook
from purgeline.orchestration import alerts
from purgeline.orchestration.alerts import AlertEvent, FailedCheck, send_alert
from purgeline.workspace.automation_settings import AlertSettings

ROOT = Path("study")
WARNING = FailedCheck("btc/bars", "splits", False, "A jump.")


@pytest.fixture(autouse=True)
def disable_retry_delays(monkeypatch):
    monkeypatch.setattr(alerts, "WEBHOOK_RETRY_DELAYS_SECONDS", (0, 0))


def test_secrets_are_read_from_the_environment_and_text_is_escaped(monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret")
    markup_text = '<!channel> "${TOKEN}"\n& <http://a|b>'
    with serve_mock_webhook() as hook:
        settings = AlertSettings(webhook=hook.url + "/${TOKEN}", headers={"Authorization": "Bearer ${TOKEN}"})
        assert send_alert(settings, ROOT, AlertEvent([markup_text], [WARNING], "nightly")) is None
    ((path, headers, body),) = hook.calls
    assert (path, headers["Authorization"]) == ("/s3cret", "Bearer s3cret")
    assert (body["status"], body["failures"], body["checks"][0]["check"]) == ("failed", [markup_text], "splits")
    assert body["text"].splitlines() == [
        "Purgeline failed in study, job nightly:",
        '&lt;!channel&gt; "${TOKEN}"',
        "&amp; &lt;http://a|b&gt;",
        "btc/bars, check splits: A jump.",
    ]


@pytest.mark.parametrize(
    ("settings", "call_count"),
    [
        ({}, 1),
        ({"level": "failure"}, 0),
        ({"mute": "splits"}, 0),
        ({"mute": "btc/bars:splits"}, 0),
        ({"mute": "eth/bars:splits"}, 1),
    ],
)
def test_a_warning_is_posted_unless_muted(settings, call_count):
    with serve_mock_webhook() as hook:
        send_alert(AlertSettings(webhook=hook.url, **settings), ROOT, AlertEvent([], [WARNING]))
        send_alert(AlertSettings(webhook=hook.url, **settings), ROOT, AlertEvent([]))
    assert [body["status"] for *_, body in hook.calls] == ["warned"] * call_count


@pytest.mark.parametrize(
    ("statuses", "calls", "problem"),
    [([503, 429], 3, None), ([500] * 9, 3, "500"), ([403], 1, "403"), ([307], 1, "307")],
)
def test_only_transient_statuses_are_retried_and_redirects_are_not_followed(statuses, calls, problem):
    with serve_mock_webhook(*statuses) as hook:
        delivery_error = send_alert(AlertSettings(webhook=hook.url), ROOT, AlertEvent(["No."]))
    assert len(hook.calls) == calls
    assert delivery_error == (problem and f"The webhook was not called: HTTP status {problem}. Check `alerts:`.")


def test_an_unreachable_webhook_raises_nothing_and_reveals_no_secret(monkeypatch):
    monkeypatch.delenv("HOOK", raising=False)
    assert "needs HOOK in the environment" in send_alert(AlertSettings(webhook="${HOOK}"), ROOT, AlertEvent(["No."]))
    for url in (f"http://127.0.0.1:{allocate_free_ports('closed')['closed']}/s3cret", "s3cret"):
        monkeypatch.setenv("HOOK", url)
        delivery_error = send_alert(AlertSettings(webhook="${HOOK}"), ROOT, AlertEvent(["No."]))
        assert delivery_error.startswith("The webhook was not called")
        assert "s3cret" not in delivery_error

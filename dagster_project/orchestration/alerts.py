"""Webhook alerts for failed runs and failed checks."""

import html
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from purgeline.warehouse.errors import DataError
from purgeline.workspace.automation_settings import AlertSettings

WEBHOOK_RETRY_DELAYS_SECONDS = (1, 5)
_TIMEOUT_SECONDS = 10
_MAX_TEXT_LENGTH = 3000
_ENV_VAR_PATTERN = re.compile(r"\$\{(\w+)\}")
_logger = logging.getLogger("purgeline")


@dataclass(frozen=True)
class FailedCheck:
    asset: str
    check: str
    blocking: bool
    message: str


@dataclass(frozen=True)
class AlertEvent:
    """The failures and failed checks to report.

    If `failures` is empty, the run succeeded. `job`, `run_id` and `url` are None for an event outside any run.
    """

    failures: Sequence[str]
    checks: Sequence[FailedCheck] = ()
    job: str | None = None
    run_id: str | None = None
    url: str | None = None


def send_alert(alerts: AlertSettings | None, root: Path, event: AlertEvent) -> str | None:
    """Post `event` to the webhook, filtered by the level and mute list of `alerts`.

    A delivery failure is logged and its message returned, not raised. Otherwise the result is None.
    """
    if not alerts:
        return None
    checks = [check for check in event.checks if _should_report(alerts, check)]
    if not (event.failures or checks):
        return None
    status = "failed" if event.failures else "warned"
    lines = [
        f"Purgeline {status} in {root.name}" + (f", job {event.job}:" if event.job else ":"),
        *event.failures,
    ]
    lines += [f"{check.asset}, check {check.check}: {check.message}" for check in checks if not check.blocking]
    # Chat services parse <...> as a link or a mention, and a message may contain a symbol or a file name.
    text = html.escape("\n".join(lines)[:_MAX_TEXT_LENGTH], quote=False) + (f"\n{event.url}" if event.url else "")
    body = {"text": text, "status": status, "workspace": root.name, **asdict(event)}
    try:
        _post_with_retries(alerts, body | {"checks": [asdict(check) for check in checks]})
    except DataError as error:
        _logger.warning(delivery_error := f"The webhook was not called: {error}")
        return delivery_error
    return None


def resolve_webhook(alerts: AlertSettings) -> tuple[str, dict[str, str]]:
    """Return the webhook URL and headers of `alerts`, with `${NAME}` replaced from the environment."""

    def read_variable(match: re.Match[str]) -> str:
        if not os.environ.get(match[1]):
            raise DataError(f"`alerts:` needs {match[1]} in the environment.")
        return os.environ[match[1]].strip()

    headers = {name: _ENV_VAR_PATTERN.sub(read_variable, text) for name, text in alerts.headers.items()}
    return _ENV_VAR_PATTERN.sub(read_variable, alerts.webhook), headers


def _should_report(alerts: AlertSettings, check: FailedCheck) -> bool:
    is_muted = alerts.level == "failure" or {check.check, f"{check.asset}:{check.check}"} & set(alerts.mute)
    return check.blocking or not is_muted


def _post_with_retries(alerts: AlertSettings, body: dict[str, Any]) -> None:
    """Post `body` to the webhook, retrying transient failures.

    Errors give only the exception's type, because the messages of `requests` contain the URL, which is often secret.
    """
    import requests

    from purgeline.warehouse.http_retry import call_with_retries

    url, headers = resolve_webhook(alerts)

    def post_body() -> None:
        response = requests.post(url, json=body, headers=headers, timeout=_TIMEOUT_SECONDS, allow_redirects=False)
        if response.status_code >= 300:
            raise requests.HTTPError(response=response)

    try:
        call_with_retries(post_body, WEBHOOK_RETRY_DELAYS_SECONDS)
    except (requests.RequestException, ValueError) as error:
        response = getattr(error, "response", None)
        reason = type(error).__name__ if response is None else f"HTTP status {response.status_code}"
        raise DataError(f"{reason}. Check `alerts:`.") from None

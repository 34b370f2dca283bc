"""The explorer's routes, security headers and error handling."""

from collections.abc import Callable, Sequence
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from purgeline.explorer import column_lineage_views, dataset_views, run_views, serving_views, study_views, trace_views
from purgeline.explorer.rendering import read_static_file
from purgeline.explorer.request_context import RequestContext
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.report.html_report import STYLESHEET_FILE, read_report_template
from purgeline.workspace.config import LOOPBACK_HOST
from purgeline.workspace.record_loss import require_intact_records

View = Callable[[RequestContext], Response]

_VIEWS: dict[str, View] = {
    "/": study_views.render_home_page,
    "/studies/{study}": study_views.render_study_page,
    "/studies/{study}/report": study_views.get_report_html,
    "/studies/{study}/figures/{figure}": study_views.get_report_figure,
    "/studies/{study}/models/{model}": study_views.render_model_page,
    "/studies/{study}/metric": trace_views.render_metric_page,
    "/studies/{study}/trace": trace_views.render_trace_page,
    "/studies/{study}/bar": trace_views.render_bar_page,
    "/studies/{study}/live": serving_views.render_live_page,
    "/studies/{study}/columns": column_lineage_views.render_columns_page,
    "/studies/{study}/runs": run_views.render_runs_page,
    "/compare": run_views.render_comparison_page,
    "/datasets/{dataset}": dataset_views.render_dataset_page,
    "/datasets/{dataset}/source": dataset_views.render_source_page,
    "/assets/{study}/{asset:path}": study_views.redirect_to_asset_page,
    "/version": lambda context: PlainTextResponse(context.version),
    "/style.css": lambda context: Response(
        read_report_template(STYLESHEET_FILE) + read_static_file(STYLESHEET_FILE), media_type="text/css"
    ),
    "/follow.js": lambda context: Response(read_static_file("follow.js"), media_type="text/javascript"),
}
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src 'self' data:; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_ERROR_PAGES = {
    404: ("No such page", "The explorer has no page at this address."),
    405: ("Read-only", "The explorer changes nothing, and answers only GET."),
    500: ("This page failed", "The cause is in the explorer's log. `purgeline verify` finds damaged files."),
}


def create_explorer_app(root: Path, allowed_hosts: Sequence[str] = ()) -> Starlette:
    """Create the app for the workspace at `root`.

    It accepts only local host names and `allowed_hosts`, which prevents DNS rebinding.
    """

    def create_endpoint(view: View) -> Callable[[Request], Response]:
        return lambda request: _add_security_headers(_handle_request(view, root, request))

    def handle_error(request: Request, error: Exception) -> Response:
        status = error.status_code if isinstance(error, HTTPException) else 500
        return _add_security_headers(
            RequestContext(root, request).render_error_page(status, *_ERROR_PAGES.get(status, _ERROR_PAGES[500]))
        )

    return Starlette(
        routes=[Route(path, create_endpoint(view)) for path, view in _VIEWS.items()],
        middleware=[
            Middleware(TrustedHostMiddleware, [LOOPBACK_HOST, "localhost", *allowed_hosts], www_redirect=False)
        ],
        exception_handlers={HTTPException: handle_error, Exception: handle_error},
    )


def _handle_request(view: View, root: Path, request: Request) -> Response:
    try:
        require_intact_records(root)
        try:
            return view(RequestContext(root, request))
        except FileNotFoundError:
            # A run published a new version, and the old files were garbage-collected during the read. Retry once.
            return view(RequestContext(root, request))
    except DataError as error:
        return RequestContext(root, request).render_error_page(404, "Nothing to show", str(error))


def _add_security_headers(response: Response) -> Response:
    for name, value in _SECURITY_HEADERS.items():
        response.headers.setdefault(name, value)
    return response

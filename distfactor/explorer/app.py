"""The Flask application: access control, routing, paging and downloads."""

import functools
import hmac
import itertools
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import urlencode

import jinja2
from flask import Flask, Response, g, render_template, request
from werkzeug.exceptions import HTTPException, SecurityError

from ..errors import DistfactorError, InputError
from ..kernels.buffers import release_unused_memory
from ..storage.filesystems.store_errors import redact_urls
from .csv_export import iter_csv_chunks
from .model import Link, Listing, Record, format_id, format_node, format_number
from .pages.local import build_local_page
from .pages.nodes import build_node_page, build_search_page
from .pages.page import Arguments, Page, Scope
from .pages.runs import build_community_history_page, build_runs_page
from .source import Source
from .tasks import PendingError

_PAGE_BUILDERS: dict[str, Callable[[Scope, Arguments], Page]] = {
    "": build_community_history_page,
    "community": build_community_history_page,
    "node": build_node_page,
    "search": build_search_page,
    "local": build_local_page,
    "runs": build_runs_page,
}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'nonce-{nonce}'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'"
)
_SUGGESTION_COUNT = 8


class _Outcome(NamedTuple):
    """The `value` of a part of a page, unless it is pending or has failed."""

    value: Any = None
    pending: str = ""
    error: str = ""


class _ListingPage(NamedTuple):
    """The `records` of a list from the position `start`."""

    records: list[Record]
    start: int
    has_more: bool
    is_truncated: bool  # whether the list may continue beyond its `max_count`
    bar_limits: dict[str, tuple[float, float]]  # by column: the range of the values so far, extended to 0


def create_app(source: Source, token: str) -> Flask:
    """Return the application that serves `source` to requests with `token`."""
    app = Flask(__package__)
    app.config["TRUSTED_HOSTS"] = ["127.0.0.1", "localhost"]  # with any port, which an SSH tunnel may change
    app.jinja_options = {"undefined": jinja2.StrictUndefined, "trim_blocks": True, "lstrip_blocks": True}
    app.jinja_env.filters |= {"number": format_number, "id": format_id, "node": format_node}
    app.jinja_env.tests["link"] = lambda value: isinstance(value, Link)
    app.jinja_env.globals |= {
        "build_url": _build_url,
        "build_current_url": _build_current_url,
        "attempt": _attempt,
        "read_listing_page": _read_listing_page,
        "source": source,
    }

    @app.before_request
    def check_access() -> Any:
        """Reject a request for another host, which DNS rebinding would make, or one without the token."""
        g.nonce = secrets.token_urlsafe(16)
        g.scope = None
        if isinstance(request.routing_exception, SecurityError):
            return Response("The Host header must be 127.0.0.1 or localhost.\n", 400, mimetype="text/plain")
        # The token is in every link, not in a cookie, which all other ports would receive and a frame might not keep.
        if request.endpoint != "static" and not hmac.compare_digest(
            request.args.get("token", "").encode(), token.encode()
        ):
            return render_template("token.html"), 403
        return None

    @app.after_request
    def set_security_headers(response: Response) -> Response:
        response.headers["Content-Security-Policy"] = _CONTENT_SECURITY_POLICY.format(nonce=g.nonce)
        response.headers["Referrer-Policy"] = "no-referrer"
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers["Cache-Control"] = "private, no-cache"
        response.call_on_close(release_unused_memory)  # each thread would otherwise keep its own peak
        return response

    for endpoint, build_page in _PAGE_BUILDERS.items():
        app.add_url_rule(f"/{endpoint}", endpoint or "overview", functools.partial(_serve_page, source, build_page))

    @app.get("/suggestions")
    def serve_suggestions() -> str:
        """Return the first matches of `q` as a fragment of HTML."""
        view = _select_scope(source).view
        text = request.args.get("q", "")
        matches = [
            (side, record) for side in view.node_sides for record in view.search_nodes(text, _SUGGESTION_COUNT, side)
        ]
        return render_template("suggestions.html", matches=matches)

    @app.errorhandler(PendingError)
    def serve_pending_page(pending: PendingError) -> tuple[str, int]:
        return render_template("message.html", title="One moment", pending=str(pending), message=""), 202

    @app.errorhandler(DistfactorError)
    @app.errorhandler(OSError)
    @app.errorhandler(HTTPException)
    def serve_error_page(error: Exception) -> tuple[str, int]:
        if request.endpoint == "static":  # `check_access` has not verified the token
            return "Not found.\n", 404
        status = 404 if isinstance(error, InputError) else getattr(error, "code", 500)
        title = "Not found" if status == 404 else getattr(error, "name", "Cannot show this page")
        message = error.description if isinstance(error, HTTPException) else redact_urls(str(error))
        return render_template("message.html", title=title, pending="", message=message), status

    return app


def _select_scope(source: Source) -> Scope:
    """Return the run and the step that the request's arguments select, and record them for its links."""
    run = source.get_run(request.args.get("run"))
    step = None
    if run:
        # A tree is the best start, and a link to another run may name a step that it does not have.
        steps = sorted(run.steps, key=lambda name: run.manifest["steps"][name]["method"] != "hvsp")
        step = next((name for name in steps if name == request.args.get("step")), steps[0])
    scope = Scope(source, run, step)
    g.view = scope.view
    g.scope = scope
    return scope


def _serve_page(source: Source, build_page: Callable[[Scope, Arguments], Page]) -> Response:
    """Return the page that `build_page` builds, or its list that the argument `download` names."""
    scope = _select_scope(source)
    page = build_page(scope, request.args)
    if (name := request.args.get("download")) is None:
        response = Response(render_template(page.template, page=page, title=page.title, **page.values))
        response.call_on_close(scope.view.queue_indexes)  # after the response, which they would delay
        return response
    for listing in filter(None, [*page.listings, page.values.get("link_listing")]):
        if listing.name == name:
            chunks = iter_csv_chunks(listing)
            headers = {"Content-Disposition": f'attachment; filename="{listing.name}.csv"'}
            return Response(itertools.chain([next(chunks)], chunks), mimetype="text/csv", headers=headers)
    raise page.values.get("pending") or InputError(f"This page has no list {name!r}.")


def _build_url(endpoint: str, /, **arguments: Any) -> str:
    """Return the relative URL of `endpoint` with `arguments`, the selected run and step, and the token."""
    if g.scope and g.scope.run:
        arguments = {"run": g.scope.run.name, "step": g.scope.step} | arguments
    if arguments.get("side") == "nodes":
        del arguments["side"]
    arguments = {name: value for name, value in arguments.items() if value is not None}
    return f"./{endpoint}?{urlencode(arguments | {'token': request.args['token']}, doseq=True)}"


def _build_current_url(**arguments: Any) -> str:
    """Return the URL of the requested page, with `arguments` replaced."""
    current_arguments = {name: values for name, values in request.args.lists() if name != "token"}
    return _build_url(request.path.removeprefix("/"), **current_arguments | arguments)


def _attempt(function: Callable[..., Any], *arguments: Any) -> _Outcome:
    """Call `function(*arguments)` for a part of a page, so that the other parts are shown if it cannot be."""
    try:
        return _Outcome(function(*arguments))
    except PendingError as pending:
        return _Outcome(pending=str(pending))
    except (DistfactorError, OSError) as error:
        return _Outcome(error=redact_urls(str(error)))


def _read_listing_page(listing: Listing) -> _ListingPage:
    """Read the records of `listing` from the position in the request's argument with its name."""
    max_count = listing.max_count or 1 << 31
    start = min(max(request.args.get(listing.name, 0, int), 0), max_count - 1)
    stop = min(start + listing.page_size, max_count)
    records = listing.read_records(min(stop + 1, max_count))
    bar_limits = {}
    for column in listing.columns:
        if column.kind == "bar":
            values = [0, *(value for record in records if abs(value := record[column.key] or 0) < float("inf"))]
            bar_limits[column.key] = min(values), max(values)
    page_records = records[start:stop]
    if listing.annotate_records:
        listing.annotate_records(page_records)
    return _ListingPage(page_records, start, len(records) > stop, len(records) == stop == max_count, bar_limits)

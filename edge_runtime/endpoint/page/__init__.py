"""The page at /: a chat that shows who guessed each token. It is an ordinary client of /v1/chat/completions."""

import json
from functools import cache
from importlib.resources import files
from pathlib import PurePath

from aiohttp import web

from edge_runtime.results import SOURCE_LABELS

PAGE_ROUTES = ("/", "/page/{name}")  # They hold no secret, and a browser must have them before it can ask for a key.

# Not from `mimetypes`, which on Windows may call a script plain text.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # The browser itself then refuses other hosts, inline scripts, and any string that a script would insert as HTML.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


async def page_file(request: web.Request) -> web.Response:
    name = request.match_info.get("name", "index.html")
    if name not in _contents():
        raise web.HTTPNotFound
    return web.Response(text=_contents()[name], content_type=_TYPES[PurePath(name).suffix], headers=_HEADERS)


@cache
def _contents() -> dict[str, str]:
    found = (each for each in files(__name__).iterdir() if PurePath(each.name).suffix in _TYPES)
    labels = f"export default new Map({json.dumps(list(SOURCE_LABELS.items()))});\n"
    return {each.name: each.read_text("utf-8") for each in found} | {"labels.js": labels}

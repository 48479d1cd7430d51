"""The page's files. They hold no data, so they are served without a key."""

from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response

_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
# Under Trusted Types with no policy, the browser refuses to read any string as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",  # After an upgrade, old scripts must not meet new ones.
}


def routes() -> APIRouter:
    api = APIRouter(prefix="/dashboard", include_in_schema=False)
    contents = {file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()}

    @api.get("")
    async def page() -> Response:
        return await static("index.html")

    @api.get("/static/{name}")
    async def static(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        media_type = _MEDIA_TYPES.get(name.rpartition(".")[2])
        return Response(contents[name], headers=_HEADERS, media_type=media_type)

    return api

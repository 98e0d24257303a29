"""The store's own files, with range requests, for plain Zarr and xarray."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request
from fastapi.responses import JSONResponse, Response

from actstore.groups import blocks
from actstore.service.guard import Refusal
from actstore.service.served import Served, TheStore
from actstore.store.io.durable import PARTIAL_SUFFIX
from actstore.store.io.files import Files
from actstore.store.io.ranges import ByteRange

router = APIRouter()
_PATH = re.compile(r"zarr\.json|(corpus|models)(/\w[\w.@+\[\]-]{0,200}){1,8}", re.ASCII)
_SHARD = re.compile(r"models/([^/]+)/([^/]+)/(?:activations|packed)/c/([0-9]{1,9})/([0-9]{1,9})/0")
_RANGE = re.compile(r"bytes=([0-9]{0,18})-([0-9]{0,18})")
_ANSWERS: dict = {
    200: {"content": {"application/octet-stream": {}}},
    206: {"description": "A range"},
    416: {"description": "No such range"},
}


@router.head("/zarr/{path:path}", include_in_schema=False)
@router.get("/zarr/{path:path}", response_class=Response, responses=_ANSWERS)
async def file(
    served: TheStore, request: Request, path: str, range: Annotated[str | None, Header()] = None
) -> Response:
    """A file of the Zarr tree. Open `/v1/zarr` with `xarray.open_zarr` and a group such as `models/gpt2/resid`."""
    if path == "zarr.json":
        return JSONResponse(await served.compute(_consolidated_root, served))
    size = await served.compute(_size, served, path)
    start, stop, headers = 0, size, {"Accept-Ranges": "bytes"}
    if (asked := _RANGE.fullmatch(range or "")) and any(asked.groups()):
        start = int(asked[1]) if asked[1] else max(size - int(asked[2]), 0)
        stop = min(int(asked[2]) + 1, size) if asked[1] and asked[2] else size
        if start >= stop:
            raise Refusal(416, "request", f"The file has {size} bytes.", {"Content-Range": f"bytes */{size}"})
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
    pieces = _pieces(served.source.files, path, start, start if request.method == "HEAD" else stop, served.block_bytes)
    return await served.stream(
        pieces, stop - start, status_code=206 if "Content-Range" in headers else 200, headers=headers
    )


def _consolidated_root(served: Served) -> dict[str, Any]:
    """With every model's metadata, since HTTP cannot list a folder."""
    files, nodes = served.source.files, {}

    def node(path: str) -> Any:
        try:
            return json.loads(files.read(path))
        except ValueError as error:
            raise files.damaged(path, "cannot be parsed") from error

    for group in ("models", *(f"models/{label}" for label in served.source.labels())):
        if files.exists(f"{group}/zarr.json"):
            nodes[group] = node(f"{group}/zarr.json")
            below = (nodes[group].pop("consolidated_metadata", None) or {}).get("metadata", {})
            nodes |= {f"{group}/{name}": metadata for name, metadata in below.items()}
    return node("zarr.json") | {
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": nodes}
    }


def _size(served: Served, path: str) -> int:
    files = served.source.files
    if not _PATH.fullmatch(path) or path.endswith(PARTIAL_SUFFIX):
        raise Refusal(404, "request", "There is no such file in the store.")
    size = files.size_inside(path)
    # Zarr takes a 404 or an empty file for a shard of fill values, so a lost one must be another error.
    if not size and (shard := _SHARD.fullmatch(path)) and shard[1] in served.source.labels():
        plan = served.source.plan(shard[1])
        stored = plan.components.get(shard[2])
        if stored and int(shard[3]) + stored.first_layer in stored.layers and int(shard[4]) < plan.n_partitions:
            raise files.damaged(path, "is missing, or not yet written")
    if size is None:
        raise Refusal(404, "request", "There is no such file in the store.")
    return size


def _pieces(files: Files, path: str, start: int, stop: int, block_bytes: int) -> Iterator[bytes]:
    with files.open(path) as opened:
        for part in blocks(stop - start, block_bytes):
            yield next(opened.read([ByteRange(start + part.start, part.stop - part.start)])).tobytes()

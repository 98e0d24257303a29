"""Serves the store's own files, with range requests, so that plain Zarr and xarray can read it."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request
from fastapi.responses import JSONResponse, Response

from actstore.groups import blocks
from actstore.service.guard import Refusal
from actstore.service.served import Served, ServedDependency
from actstore.store.io.durable import PARTIAL_SUFFIX
from actstore.store.io.files import Files
from actstore.store.io.ranges import ByteRange

router = APIRouter()
_ALLOWED_PATH = re.compile(r"zarr\.json|(corpus|models)(/\w[\w.@+\[\]-]{0,200}){1,8}", re.ASCII)
# Its groups are the model's label, the component, the index on the layer axis, and the partition.
_SHARD_PATH = re.compile(r"models/([^/]+)/([^/]+)/(?:activations|packed)/c/([0-9]{1,9})/([0-9]{1,9})/0")
_RANGE_HEADER = re.compile(r"bytes=([0-9]{0,18})-([0-9]{0,18})")
_RESPONSES: dict = {
    200: {"content": {"application/octet-stream": {}}},
    206: {"description": "A range"},
    416: {"description": "No such range"},
}


@router.head("/zarr/{path:path}", include_in_schema=False)
@router.get("/zarr/{path:path}", response_class=Response, responses=_RESPONSES)
async def file(
    served: ServedDependency, request: Request, path: str, range: Annotated[str | None, Header()] = None
) -> Response:
    """Return a file of the Zarr tree. Open `/v1/zarr` with `xarray.open_zarr` and a group like `models/gpt2/resid`."""
    if path == "zarr.json":
        return JSONResponse(await served.in_thread(_consolidated_root, served))
    size = await served.in_thread(_file_size, served, path)
    requested = _parse_range(range or "", size)
    start, stop = requested or (0, size)
    headers = {"Accept-Ranges": "bytes"}
    if requested:
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
    stop_reading = start if request.method == "HEAD" else stop
    pieces = _read_blocks(served.source.files, path, start, stop_reading, served.block_bytes)
    return await served.stream(pieces, stop - start, status_code=206 if requested else 200, headers=headers)


def _parse_range(header: str, size: int) -> tuple[int, int] | None:
    """Return the start and stop that a `Range` header asks for among `size` bytes, or None if it is invalid."""
    match = _RANGE_HEADER.fullmatch(header)
    if match is None or not any(match.groups()):
        return None
    first, last = match.groups()
    if first:
        start = int(first)
        stop = min(int(last) + 1, size) if last else size
    else:  # `bytes=-N` means the last N bytes
        start = max(size - int(last), 0)
        stop = size
    if start >= stop:
        raise Refusal(416, "request", f"The file has {size} bytes.", {"Content-Range": f"bytes */{size}"})
    return start, stop


def _consolidated_root(served: Served) -> dict[str, Any]:
    """Return the root's Zarr metadata with every model's consolidated into it, since HTTP cannot list a folder."""
    files = served.source.files

    def read_json(path: str) -> Any:
        try:
            return json.loads(files.read(path))
        except ValueError as error:
            raise files.damaged(path, "cannot be parsed") from error

    nodes = {}
    for group in ("models", *(f"models/{label}" for label in served.source.labels())):
        if not files.exists(f"{group}/zarr.json"):
            continue
        nodes[group] = read_json(f"{group}/zarr.json")
        consolidated = nodes[group].pop("consolidated_metadata", None) or {}
        for name, metadata in consolidated.get("metadata", {}).items():
            nodes[f"{group}/{name}"] = metadata
    root = read_json("zarr.json")
    return root | {"consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": nodes}}


def _file_size(served: Served, path: str) -> int:
    """Return the size of a file of the store, or refuse a path that is absent or may not be served."""
    files = served.source.files
    if not _ALLOWED_PATH.fullmatch(path) or path.endswith(PARTIAL_SUFFIX):
        raise Refusal(404, "request", "There is no such file in the store.")
    size = files.size_inside(path)
    # Zarr takes a 404 or an empty file for a shard of fill values, so a lost one must be another error.
    if not size and _is_planned_shard(served, path):
        raise files.damaged(path, "is missing, or not yet written")
    if size is None:
        raise Refusal(404, "request", "There is no such file in the store.")
    return size


def _is_planned_shard(served: Served, path: str) -> bool:
    """Tell whether a path is that of a shard which a model's plan says should exist."""
    match = _SHARD_PATH.fullmatch(path)
    if match is None:
        return False
    label, name, layer_index, partition = match.groups()
    if label not in served.source.labels():
        return False
    plan = served.source.plan(label)
    component = plan.components.get(name)
    if component is None:
        return False
    layer = component.first_layer + int(layer_index)
    return layer in component.layers and int(partition) < plan.n_partitions


def _read_blocks(files: Files, path: str, start: int, stop: int, block_bytes: int) -> Iterator[bytes]:
    """Yield a file's bytes from `start` to `stop`, a block at a time."""
    with files.open(path) as opened:
        for block in blocks(stop - start, block_bytes):
            byte_range = ByteRange(start + block.start, block.stop - block.start)
            yield next(opened.read([byte_range])).tobytes()

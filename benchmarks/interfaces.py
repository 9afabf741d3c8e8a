"""Every way in, small and large: bodies, image sizes, batches, `modserve predict`, upload and listing."""

import base64
import io
import itertools
import json
import statistics
import subprocess
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
from PIL import Image

from benchmarks.fleet import domain_names, upload, variant
from benchmarks.load import Traffic, run_load
from benchmarks.servers import MODSERVE, Server
from benchmarks.workspace import Workspace, workspace_parser

BOUNDARY = "benchmark-boundary"
MULTIPART = f"multipart/form-data; boundary={BOUNDARY}"


class Case(NamedTuple):
    name: str
    bodies: list[bytes]
    content_type: str = "application/octet-stream"
    route: str = "classify"
    images: int = 1


def multipart(images: Sequence[bytes]) -> bytes:
    files = [("image", (f"{index}.jpg", image)) for index, image in enumerate(images)]
    return httpx.Request("POST", "/", files=files, headers={"Content-Type": MULTIPART}).read()


def redrawn(photo: bytes, size: tuple[int, int], format: str) -> bytes:
    """With a sensor's grain, without which an enlarged photo would be unrealistically small and quick."""
    smooth = np.asarray(Image.open(io.BytesIO(photo)).convert("RGB").resize(size))
    grain = np.random.default_rng(0).integers(-6, 7, smooth.shape, np.int16)
    file = io.BytesIO()
    Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8)).save(file, format, quality=92)
    return file.getvalue()


def cases(workspace: Workspace) -> Iterator[Case]:
    photos = [path.read_bytes() for path in workspace.photos]
    texts = [base64.b64encode(photo).decode() for photo in photos]
    yield Case("raw", photos)
    yield Case("multipart", [multipart([photo]) for photo in photos], MULTIPART)
    yield Case("JSON", [json.dumps({"image": text}).encode() for text in texts], "application/json")
    yield Case("32 px PNG", [redrawn(workspace.photo, (32, 32), "PNG")])
    yield Case("12-megapixel JPEG", [redrawn(workspace.photo, (4000, 3000), "JPEG")])
    batches = [multipart((photos * 8)[start : start + 8]) for start in range(len(photos))]
    yield Case("classify-batch of 8", batches, MULTIPART, "classify-batch", 8)


def median_ms(calls: Sequence[Callable[[], object]]) -> float:
    return 1000 * statistics.median(timeit.timeit(call, number=1) for call in calls)


def time_case(server: Server, case: Case, seconds: float, connections: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(index)) for index in range(len(case.bodies))]
        for path, body in zip(paths, case.bodies, strict=True):
            path.write_bytes(body)
        traffic = Traffic(domain_names(1), paths, route=case.route, content_type=case.content_type)
        alone = run_load(server, traffic, 1.5, warm_up=0.5, connections=1).checked()
        load = run_load(server, traffic, seconds, connections=max(4, connections // case.images)).checked()
    return {
        "request": case.name,
        "body, kB": statistics.mean(map(len, case.bodies)) / 1000,
        "alone, ms": alone.latency_ms(50),
        "under load, images/s": load.rate * case.images,
        "CPU an image, ms": load.cpu_ms / case.images,
    }


def time_predict(workspace: Workspace, bundle: Path, files: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        for index, photo in zip(range(files), itertools.cycle(workspace.photos)):
            Path(folder, f"{index}{photo.suffix}").symlink_to(photo.resolve())
        command = [
            *MODSERVE,
            "predict",
            str(bundle),
            folder,
            "--json",
            "--backbone",
            workspace.backbone_source,
        ]
        start = time.perf_counter()
        lines = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
        seconds = time.perf_counter() - start
    if (answered := sum("predictions" in json.loads(line) for line in lines)) != files:
        raise RuntimeError(f"predict answered {answered} of {files} files")
    return {
        "`modserve predict`, files": files,
        "seconds, with start-up": seconds,
        "images/s": files / seconds,
    }


def main() -> None:
    parser = workspace_parser(__doc__, seconds=6)
    parser.add_argument("--domains", type=int, default=1000, help="in the store that is listed")
    parser.add_argument("--files", type=int, nargs="+", default=[10, 5000], help="for `modserve predict`")
    arguments = parser.parse_args()
    workspace = Workspace(arguments)
    store = workspace.store(arguments.domains)
    if arguments.prepare:
        return

    table = workspace.table("interfaces")
    with workspace.serve(store) as server:
        for case in cases(workspace):
            table.add(time_case(server, case, arguments.seconds, arguments.connections))
        for path in ("/v1/domains", f"/v1/domains/{domain_names(1)[0]}"):
            get = partial(lambda path: server.client.get(path).raise_for_status(), path)
            table.add({"call": f"GET {path}, among {arguments.domains:,}", "ms": median_ms([get] * 21)})
    with tempfile.TemporaryDirectory(dir=workspace.folder) as empty, workspace.serve(Path(empty)) as server:
        bundles = {
            d: variant(workspace.bundle, workspace.backbone, i) for i, d in enumerate(domain_names(15))
        }
        uploads = [partial(upload, server, domain, data) for domain, data in bundles.items()]
        table.add(
            {"call": f"upload of {arguments.bundle.stat().st_size / 1e6:.2f} MB", "ms": median_ms(uploads)}
        )
    for files in arguments.files:
        table.add(time_predict(workspace, arguments.bundle, files))


if __name__ == "__main__":
    main()

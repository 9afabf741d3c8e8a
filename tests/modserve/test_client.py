"""The Python clients, `load` and `modserve classify`, against a real server."""

import asyncio
import inspect
import io
import itertools
import json
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import modserve
from adapters_store.schemas import Quotas
from modserve import AsyncClient, Client, Failure, ModserveError, ServerError
from modserve.cli import main
from modserve.client.batches import Batches
from modserve.client.managing import QuotaChanges
from modserve.images import encoded
from modulation.bundle import read_bundle
from modulation.engines.reference import ReferenceEngine
from modulation.engines.select import open_engine
from modulation.errors import BadBundleError, BadImageError
from modulation.image import decode
from modulation.manifest import Preprocessing
from modulation.synthetic import random_bundle
from tests.modserve.clients import connected
from tests.server import eventually, png
from tests.variants import multi_label
from training.inference import classify_files


@pytest.fixture(scope="module")
def bundles(backbone):
    return [random_bundle(backbone, seed, size=(32, 32)) for seed in range(2)]


@pytest.fixture(params=[Client, AsyncClient])
def client(request, server):
    with connected(request.param, server.url, server.admin_key) as client:
        yield client


@pytest.fixture
def domain(server, bundles, numbers):
    server.push(name := f"client-{next(numbers)}", bundles[0], tenant=name)
    return name


@pytest.fixture(scope="module")
def numbers():
    return itertools.count()


def native(server, domain, image, **parameters):
    answer = server.client.post(f"/v1/domains/{domain}/classify", content=image, params=parameters).json()
    return [(item["label"], pytest.approx(item["score"], abs=1e-4)) for item in answer["predictions"]]


def batch_requests(server, domain, images):
    """The usage events of a domain's batches, once they account for so many images."""

    def logged():
        events = [
            e for e in server.events("usage") if (e["route"], e.get("domain")) == ("classify_batch", domain)
        ]
        return sum(event["images"] for event in events) == images and events

    return eventually(logged)


def test_every_form_of_an_image_gets_the_native_answer(client, server, domain, tmp_path):
    (path := tmp_path / "image.png").write_bytes(png())
    pixels = np.asarray(Image.open(io.BytesIO(png())))
    expected = native(server, domain, png(), top_k=3)
    for image in (
        png(),
        bytearray(png()),
        path,
        str(path),
        io.BytesIO(png()),
        Image.fromarray(pixels),
        pixels,
    ):
        answer = client.classify(domain, image, top_k=3)
        assert answer.predictions == expected
        assert (answer.label, answer.version, answer.precision) == (expected[0][0], 1, "fp32")
    assert [r.predictions for r in client.classify_batch(domain, np.stack([pixels] * 2), top_k=3)] == [
        expected
    ] * 2
    embedding = server.client.post(f"/v1/domains/{domain}/embed", content=png()).json()["embedding"]
    assert client.embed(domain, path) == pytest.approx(embedding, abs=1e-4)


def test_a_batch_is_split_keeps_its_order_and_fails_only_its_bad_images(client, server, domain, tmp_path):
    images = [png(seed) for seed in range(9)]
    bad = {0: tmp_path / "missing.png", 1: np.zeros((8, 8, 3)), 5: b"%PDF", 6: b"", 9: tmp_path}
    mixed = [*images]
    for index, image in bad.items():
        mixed.insert(index, image)
    results = list(client.classify_each(domain, iter(mixed), batch_size=2))
    assert [index for index, result in enumerate(results) if isinstance(result, Failure)] == [*bad]
    assert results[0] == Failure("No such file or directory")
    assert (results[5].status, "it is a PDF" in results[5].error) == (400, True)
    good = [result.predictions for result in results if not isinstance(result, Failure)]
    assert good == [native(server, domain, image) for image in images]
    assert len(batch_requests(server, domain, 9)) == 6
    assert client.classify_batch(domain, []) == []


def test_a_batch_shrinks_to_the_servers_limit(client, server, domain):
    padded = [png(seed) + bytes(300_000) for seed in range(6)]
    *results, huge = client.classify_batch(domain, [*padded, bytes(2 << 20)])
    assert [result.predictions for result in results] == [native(server, domain, file) for file in padded]
    assert (huge.status, "limit of 1,048,576 bytes" in huge.error) == (413, True)


def test_one_version_answers_all_of_a_batch_during_a_canary(client, server, domain, bundles):
    client.push(domain, bundles[1], activate=False)
    client.canary(domain, 2, 50, force=True)
    assert len({result.version for result in client.classify_batch(domain, [png()] * 16, batch_size=1)}) == 1
    assert client.classify_batch(domain, [png()], version=2)[0].label.startswith("class-1-")


def test_answers_with_very_many_labels_still_all_arrive(server, domain, backbone):
    wide = random_bundle(backbone, size=(32, 32), classes=9000, method="head")
    with Client(server.url, server.admin_key) as client:
        for bundle in (wide, multi_label(backbone, wide, [0.0] * 9000)):
            client.push(domain, bundle, force=True)
            results = client.classify_batch(domain, [png()] * 3, top_k=9000)
            assert [len(result.predictions) for result in results] == [9000] * 3


def test_a_quota_slows_a_batch_and_fails_none_of_it(client, server, domain):
    client.set_quotas(domain, images_per_second=4)
    results = client.classify_batch(domain, [png()] * 8, batch_size=4)
    assert [result.version for result in results] == [1] * 8
    assert len(batch_requests(server, domain, 8)) <= 4  # it waited, and did not keep asking


def test_quotas_that_are_set_at_the_same_moment_all_hold(server, domain):
    wanted = {"images_per_second": 7, "domains": 8, "stored_bytes": 9, "keys": None, "history_bytes": 10**6}

    async def set_each():
        async with AsyncClient(server.url, server.admin_key) as client:
            await asyncio.gather(*(client.set_quotas(domain, **{name: wanted[name]}) for name in wanted))
            return await client.tenant(domain)

    assert asyncio.run(set_each()).quotas.model_dump() == wanted


def test_the_admin_calls_are_typed(client, domain, bundles):
    assert not client.push(domain, bundles[0]).created
    with pytest.raises(ServerError, match="force") as raised:
        client.push(domain, bundles[1])
    assert raised.value.status == 409
    assert client.push(domain, bundles[1], force=True).version == 2
    assert client.rollback(domain, force=True).traffic.version == 1
    assert client.download(domain, 2) == bundles[1]
    assert [event.action for event in client.history(domain)] == ["rollback", "upload", "upload"]
    assert [summary.domain for summary in client.domains(tenant=domain)] == [domain]
    assert client.domain(domain).versions[0].preprocessing.height == 32
    made = client.create_key(tenant=domain, domains=["a-*"])
    assert client.revoke_key(made.key) == made.id
    assert [(key.domains, bool(key.revoked_at)) for key in client.keys(tenant=domain)] == [(["a-*"], True)]
    assert client.own_key().role == "admin"
    assert client.activity(tenant=domain).images == 0
    assert client.purge(domain).domains == 1
    assert QuotaChanges.__annotations__.keys() == Quotas.model_fields.keys()


def test_a_stream_reads_little_ahead_and_stops_with_its_reader(server, domain):
    taken = itertools.count()
    endless = (png() for _ in taken)

    async def first():
        async with AsyncClient(server.url, server.admin_key) as client:
            results = client.classify_each(domain, endless, batch_size=1, concurrency=2)
            await anext(results)
            await anext(results)
            await results.aclose()
            return asyncio.all_tasks() - {asyncio.current_task()}

    assert not asyncio.run(first())
    with Client(server.url, server.admin_key) as client:
        results = client.classify_each(domain, endless, batch_size=1, concurrency=2)
        assert next(results).version == 1
        results.close()
    assert next(taken) <= 8


def test_a_mistake_is_refused_in_words(client, domain):
    for one in ("a.png", png(), np.zeros((8, 8, 3), np.uint8), Image.new("RGB", (8, 8))):
        with pytest.raises(BadImageError, match="put it in a list"):
            client.classify_batch(domain, one)
    for image in (
        np.zeros((8, 8, 3)),
        np.zeros((3, 8, 8), np.uint8),
        np.zeros((0, 8), np.uint8),
        None,
        [png()],
    ):
        with pytest.raises(BadImageError, match="is no image"):
            client.classify(domain, image)
    with pytest.raises(BadImageError, match="no URL is fetched"):
        client.classify(domain, "https://example.invalid/a.png")
    with pytest.raises(ModserveError, match="batch_size is 0"):
        client.classify_batch(domain, [png()], batch_size=0)
    with pytest.raises(ServerError, match="no domain"):
        client.classify_batch("missing", [png()] * 3, batch_size=1, version=1)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    ("mode", "format"),
    [
        ("RGB", "PNG"),
        ("RGBA", "PNG"),
        ("P", "PNG"),
        ("I;16", "PNG"),
        ("1", "PNG"),
        ("CMYK", "JPEG"),
        ("F", "TIFF"),
    ],
)
def test_a_pil_image_is_seen_as_the_file_that_it_came_from(mode, format, compress):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6  # on its side
    source = Image.open(io.BytesIO(png())).convert("L" if mode == "I;16" else "RGB").convert(mode)
    source.save(file, format, exif=exif, **({"transparency": source.getpixel((0, 0))} if mode == "P" else {}))
    shape = Preprocessing(height=32, width=32)
    with Image.open(io.BytesIO(file.getvalue())) as image:
        assert np.array_equal(decode(encoded(image, compress), shape), decode(file.getvalue(), shape))


@given(st.lists(st.binary(max_size=9)), st.integers(1, 4), st.integers(1, 20))
def test_batches_keep_every_file_in_order_within_both_limits(files, most_images, most_bytes):
    batches = list(iter(Batches(files, most_images, most_bytes, False).take, []))
    assert [file for batch in batches for file in batch] == files
    assert all(len(b) == 1 or (len(b) <= most_images and sum(map(len, b)) <= most_bytes) for b in batches)


def test_load_gives_the_servers_answers_and_classify_prints_what_predict_does(
    server, domain, bundles, backbone_file, tmp_path, capsys, monkeypatch
):
    (bundle := tmp_path / "bundle.safetensors").write_bytes(bundles[0])
    engines = []  # proving an engine takes seconds, so all three runs share the first

    def shared_engine(*arguments, **options):
        engines.append(engines[0] if engines else open_engine(*arguments, **options))
        return engines[0]

    monkeypatch.setattr("modulation.inference.open_engine", shared_engine)
    classifier = modserve.load(bundle, backbone=backbone_file, device="cpu", precision="fp32")
    images = [png(seed) for seed in range(40)]
    *results, failure = classifier.classify_batch(itertools.chain(images, [b"%PDF"]), top_k=2)
    assert [r.predictions for r in results[::13]] == [
        native(server, domain, i, top_k=2) for i in images[::13]
    ]
    assert (len(results), "it is a PDF" in failure.error) == (40, True)
    assert classifier.classify(np.asarray(Image.open(io.BytesIO(png())))).predictions == native(
        server, domain, png()
    )
    embedding = server.client.post(f"/v1/domains/{domain}/embed", content=png()).json()["embedding"]
    assert classifier.embed(png()) == pytest.approx(embedding, abs=1e-3)

    def frames():
        frame = np.empty((32, 32, 3), np.uint8)
        for image in images[:3]:
            frame[:] = Image.open(io.BytesIO(image))
            yield frame

    assert [r.predictions for r in classifier.classify_batch(frames())] == [
        native(server, domain, image) for image in images[:3]
    ]

    (folder := tmp_path / "photos").mkdir()
    for name, data in (("a.png", b"%PDF"), ("b.png", png(1)), ("=c.png", png(2))):
        (folder / name).write_bytes(data)
    with zipfile.ZipFile(tmp_path / "more.zip", "w") as archive:
        archive.writestr("d.png", png(3))
    paths = [str(tmp_path / name) for name in ("missing", "photos", "more.zip")]
    remote = ["classify", domain, *paths, "--url", server.url, "--key", server.admin_key]
    local = ["predict", str(bundle), *paths, "--backbone", str(backbone_file), "--precision", "fp32"]

    def output(command):
        status, (out, err) = main(command), capsys.readouterr()
        parts = re.split(r"(\d\.\d+(?:e-\d+)?)", out)
        return status, err, parts[::2], [float(number) for number in parts[1::2]]

    for options in (["--top-k", "99"], ["--json"]):
        *text, numbers = output([*local, *options, "--device", "cpu"])
        assert len(numbers) >= 15
        assert output([*remote, *options]) == (*text, pytest.approx(numbers, abs=1e-4))


def test_an_image_that_overflows_fails_alone_in_process_but_stops_a_measurement(backbone, bundles, tmp_path):
    class Overflowing(ReferenceEngine):
        def run(self, batch, **options):
            (output,) = super().run(batch, **options)
            output.logits[~batch[0].pixels.any((1, 2, 3))] = np.inf
            return [output]

    files = [tmp_path / f"{index}.png" for index in range(3)]
    for file, level in zip(files, (128, 0, 128), strict=True):
        Image.new("L", (32, 32), level).save(file)
    parts = Overflowing(backbone), read_bundle(bundles[0], backbone)
    first, failure, last = modserve.Classifier(*parts).classify_batch(files)
    assert (first.label, "non-finite" in failure.error) == (last.label, True)
    assert [isinstance(found, str) for found in classify_files(*parts, "fp32", files, 1)] == [
        False,
        True,
        False,
    ]
    with pytest.raises(BadBundleError, match="non-finite"):
        list(classify_files(*parts, "fp32", files, 1, strict=True))


@pytest.mark.parametrize(
    ("variable", "value"), [("https_proxy", "ftp://127.0.0.1"), ("SSL_CERT_FILE", "/missing.pem")]
)
def test_a_bad_variable_for_connections_is_named(monkeypatch, variable, value):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv(variable, value)
    with pytest.raises(ServerError, match=variable.upper()):
        Client("https://example.invalid", "key")  # which sends nothing


def test_the_client_and_its_command_import_no_torch(server, domain, tmp_path):
    (tmp_path / "a.png").write_bytes(png())
    script = f"""
import sys, modserve, numpy
with modserve.Client() as client:
    client.classify({domain!r}, numpy.zeros((8, 8), "uint8"))
assert not {{"torch", "service", "training"}} & sys.modules.keys()
from modserve.cli import main
assert main(["classify", {domain!r}, "a.png", "--json"]) == 0
assert "torch" not in sys.modules
"""
    env = {"MODSERVE_URL": server.url, "MODSERVE_KEY": server.admin_key}
    ended = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    assert json.loads(ended.stdout)["task"] == "single-label"


def test_help_shows_each_calls_own_signature(server):
    with Client(server.url, "key") as client:
        assert [*inspect.signature(client.canary).parameters] == ["domain", "version", "percent", "force"]
    assert Client.canary.__doc__.startswith("Send a share")

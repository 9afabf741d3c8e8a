import base64
import contextlib
import json
import tracemalloc

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adapters_store.schemas import MAX_BATCH_IMAGES
from modulation.errors import BadImageError, TooLargeError
from service.bodies import image_file, only_source, sources

FILE = b"\x89PNG" + bytes(range(256)) + b"\r\n--"
BASE64 = base64.b64encode(FILE).decode()
WRAPPED = base64.encodebytes(FILE).decode()


def multipart(files, **fields):
    request = httpx.Request("POST", "http://test", files=[("upload", file) for file in files], data=fields)
    return request.read(), request.headers["content-type"]


@pytest.mark.parametrize(
    "body",
    [
        json.dumps({"image": BASE64}),
        json.dumps({"image": WRAPPED}),
        f'{{"image": "{WRAPPED}"}}',
        json.dumps({"image": f"data:image/png;base64,{BASE64}"}),
        json.dumps({"image": base64.urlsafe_b64encode(FILE).decode().rstrip("=")}),
        "\ufeff\r\n " + json.dumps({"images": [BASE64], "id": 7}),
    ],
)
def test_base64_is_read_as_people_send_it(body):
    assert image_file(only_source(body.encode(), "application/x-www-form-urlencoded")) == FILE


@pytest.mark.parametrize(
    "label", ["", "application/json", "multipart/form-data", "multipart/mixed; boundary=x"]
)
def test_a_raw_image_is_read_whatever_it_is_called(label):
    assert only_source(FILE, label) == FILE


@given(
    st.lists(st.binary(max_size=40) | st.sampled_from([b"\r\n", b"\r\n\r\n--", FILE]), min_size=1, max_size=5)
)
def test_multipart_gives_its_files_exactly_and_ignores_other_fields(files):
    assert sources(*multipart(files, note="text")) == files


@pytest.mark.parametrize(
    ("body", "label", "cause"),
    [
        (b"", "", "no image"),
        (b'{"image": "abc', "", "not valid JSON"),
        (b'{"picture": "abc"}', "", "must be"),
        (b"[" * 100_000, "", "not valid JSON"),
        (b'{"image": "%%%"}', "", "not valid base64"),
        (b'{"image": "https://example.invalid/a.png"}', "", "fetches no URL"),
        (multipart([FILE])[0][:-10], "multipart/form-data; boundary=", "truncated"),
        (*multipart([FILE, FILE]), "classify-batch"),
    ],
    ids=range(8),
)
def test_a_bad_body_names_its_cause(body, label, cause):
    label += body[2:34].decode() if label.endswith("=") else ""
    with pytest.raises(BadImageError, match=cause):
        image_file(only_source(body, label))


@pytest.mark.parametrize(
    "body", [b"[" + b"[]," * 2_000_000, b"--x\r\n" * 1_000_000], ids=["json", "multipart"]
)
def test_a_body_of_countless_items_is_refused_before_they_are_made(body):
    tracemalloc.start()
    with pytest.raises(TooLargeError):
        sources(body, "multipart/form-data; boundary=x")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * len(body)


@pytest.mark.parametrize("escaped", [False, True])
def test_one_emoji_does_not_multiply_a_bodys_memory(escaped):
    body = json.dumps({"image": "\U0001f600" + "A" * 4_000_000}, ensure_ascii=escaped).encode()
    tracemalloc.start()
    sources(body, "")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * len(body)


def test_a_full_batch_of_data_urls_passes_and_one_more_does_not():
    images = [f"data:image/png;base64,{BASE64}"] * MAX_BATCH_IMAGES
    assert len(sources(json.dumps({"images": images}).encode(), "")) == MAX_BATCH_IMAGES
    with pytest.raises(TooLargeError):
        sources(json.dumps({"images": [*images, BASE64]}).encode(), "")


@given(
    st.lists(
        st.sampled_from([b"{", b"}", b'"image":', b'"\xff', b'"', b"--x", b"\r\n", b"--", b";filename="])
    )
)
def test_any_body_gives_images_or_a_refusal(pieces):
    with contextlib.suppress(BadImageError, TooLargeError):
        found = sources(b"".join(pieces), "multipart/form-data; boundary=x")
        assert found
        assert all(isinstance(image_file(source), bytes) for source in found)

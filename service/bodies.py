"""The images inside a request's body: the body itself, multipart files, or base64 in JSON."""

import base64
import codecs
import re
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from adapters_store.schemas import MAX_BATCH_IMAGES
from modulation.errors import BadImageError, TooLargeError

MAX_OTHER_FIELDS = 64

Model = TypeVar("Model", bound=BaseModel)

Source = bytes | memoryview | str
"""An image file, or its base64."""

_JSON = re.compile(rb"(?:\xef\xbb\xbf)?[ \t\r\n]{0,64}[{\[]")
_BOUNDARY = re.compile(r'multipart/.*?;\s*boundary=(?:"([^"]{1,200})"|([^\s;"]{1,200}))', re.IGNORECASE)
_FILE_PART = re.compile(rb';\s*(?:filename\*?=|name="?(?:image|file)s?\b)', re.IGNORECASE)
_TOO_MANY = f"the body holds too many items; the limit is {MAX_BATCH_IMAGES} images, so split the batch"


class _Document(BaseModel):
    """Bytes, because one emoji makes Python keep a whole string in four bytes a character."""

    image: bytes | None = None
    images: list[bytes] | None = None


def is_json(body: bytes) -> bool:
    """Clients mislabel bodies (curl calls each a form), so the bytes decide: no image starts like JSON."""
    return _JSON.match(body) is not None


def sources(body: bytes, content_type: str) -> list[Source]:
    found: list[Source]
    if is_json(body):
        found = _from_json(body)
    elif (match := _BOUNDARY.match(content_type)) and (
        delimiter := f"--{match[1] or match[2]}".encode("latin-1")
    ) in body[:4096]:
        found = _from_multipart(body, delimiter)
    else:
        found = [body] if body else []
    if not found:
        raise BadImageError(
            'the body holds no image; send a file as the body, as a multipart file, or as {"image": base64}'
        )
    if len(found) > MAX_BATCH_IMAGES:
        raise TooLargeError(_TOO_MANY)
    return found


def only_source(body: bytes, content_type: str) -> Source:
    first, *others = sources(body, content_type)
    if others:
        raise BadImageError(f"the body holds {len(others) + 1} images; send one, or use classify-batch")
    return first


def image_file(source: Source) -> bytes:
    """Base64 may be a data URL, have line breaks, lack its padding, or use the URL-safe alphabet."""
    if not isinstance(source, str):
        return bytes(source)
    start = source[:256].lstrip().lower()
    if start.startswith(("http://", "https://")):
        raise BadImageError("the server fetches no URL; send the image's bytes as base64")
    if start.startswith("data:"):
        source = source.partition(",")[2]
    try:
        digits = source.encode("ascii").translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError as error:
        raise BadImageError("the image is not valid base64") from error


def document(body: bytes, model: type[Model]) -> Model:
    """A JSON body that holds little but images. Raises ValidationError if it is JSON of another form."""
    # Small values take many times their text in memory, so count them before parsing. A data URL has a comma.
    if body.count(b",") > 2 * MAX_BATCH_IMAGES + MAX_OTHER_FIELDS:
        raise TooLargeError(_TOO_MANY)
    try:
        # `base64` wraps its lines, and shells paste them in as they are.
        return model.model_validate_json(body.removeprefix(codecs.BOM_UTF8).translate(None, b"\t\r\n"))
    except ValidationError as error:
        if (fault := error.errors(include_input=False)[0])["type"] == "json_invalid":
            raise BadImageError(f"the body is not valid JSON: {fault['ctx']['error']}") from error
        raise


def _from_json(body: bytes) -> list[Source]:
    try:
        given = document(body, _Document)
    except ValidationError:
        given = _Document()
    match given.image, given.images:
        case bytes(image), None:
            return [image.decode("latin-1")]
        case None, list(images):
            return [image.decode("latin-1") for image in images]
    raise BadImageError('a JSON body must be {"image": base64} or {"images": [base64, ...]}')


def _from_multipart(body: bytes, delimiter: bytes) -> list[Source]:
    most = MAX_BATCH_IMAGES + MAX_OTHER_FIELDS
    *parts, end = body[body.index(delimiter) + len(delimiter) :].split(b"\r\n" + delimiter, most)
    if len(parts) == most:
        raise TooLargeError(_TOO_MANY)
    if not end.startswith(b"--"):
        raise BadImageError("the multipart body is truncated before its last boundary")
    split = (part.partition(b"\r\n\r\n") for part in parts)
    return [content for headers, _, content in split if _FILE_PART.search(headers, 0, 4096)]

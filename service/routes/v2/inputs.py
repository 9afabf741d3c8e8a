"""An inference request's body, taken apart into its images."""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError
from pydantic_core import from_json

from adapters_store.schemas import MAX_BATCH_IMAGES
from modulation.errors import BadImageError, TooLargeError
from modulation.image import Pixels
from modulation.manifest import Preprocessing
from service.bodies import Source
from service.problems import Problem, described
from service.routes.v2 import numbers
from service.routes.v2.documents import InferenceRequest, InputTensor

LENGTH = struct.Struct("<I")  # before each element of a binary BYTES tensor
DTYPES = {"UINT8": "u1", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8"}

MAX_JSON_VALUES = 1 << 22  # in a tensor: one image of the largest size, or 27 of 224 px
MAX_OTHER_VALUES = 4096  # a data URL has a comma, and may stand in a list of its own
PARSED_BYTES_A_CHARACTER = 4
UNCOUNTED_BYTES = 256 << 10
# A bicubic resize of floats overshoots black and white at sharp edges, but by little and in few places.
MAX_OVERSHOOT, MAX_MEAN_OVERSHOOT = 64.0, 0.25  # in pixel levels

Image = Source | NDArray[Any]
"""A file, or pixels: uint8 or normalised floats, [H, W, 3]."""

Room = Callable[[int], AbstractContextManager[None]]

Data = memoryview | Callable[[int], NDArray[np.float32]]
"""A tensor's binary data, or what parses so many numbers from its JSON."""


class Inference(NamedTuple):
    request: InferenceRequest  # without its data
    images: Sequence[Image]


def json_length(header: str, body: bytes) -> int:
    """How much of the body is JSON, by its Inference-Header-Content-Length."""
    if not header:
        return len(body)
    if not (header.isascii() and header.isdigit() and len(header) < 20 and int(header) <= len(body)):
        raise Problem(
            400, f"Inference-Header-Content-Length is {header[:40]!r}, and the body has {len(body):,} bytes"
        )
    return int(header)


def parse(body: bytes, length: int, shape: Preprocessing, room: Room) -> Inference:
    """The JSON is the first `length` bytes. Its numbers are parsed only once their shape has passed."""
    with room(PARSED_BYTES_A_CHARACTER * length) if length > UNCOUNTED_BYTES else nullcontext():
        where = numbers.locate(body, length)
        request = _request(
            body[: where.start] + b"[]" + body[where.stop : length] if where else body[:length]
        )
        (tensor,) = request.inputs
        binary = _binary(tensor, memoryview(body)[length:])
        in_json = functools.partial(numbers.parse, body, where if tensor.data == [] else None)
        images = _images(tensor, in_json if binary is None else binary, shape)
        tensor.data = None
    return Inference(request, images)


def pixel_levels(values: NDArray[Any], mean: Sequence[float], std: Sequence[float]) -> Pixels:
    """Undo a client's normalisation, which the engine does again. `mean` and `std` are from 0 to 1."""
    if values.dtype == np.uint8:
        return np.array(values, order="C")
    planes = values.transpose(2, 0, 1)  # as they were sent
    scale, shift = (255 * np.array(part, np.float32)[:, None, None] for part in (std, mean))
    with np.errstate(over="ignore", invalid="ignore"):
        levels = np.multiply(planes, scale, dtype=np.float32)
        levels += shift
        is_image = (levels.min() > -0.5 and levels.max() < 255.5) or _clip_overshoot(levels)
    if not is_image:
        raise BadImageError(
            f"the values, from {planes.min():.4g} to {planes.max():.4g}, are no normalised image; send "
            f"(RGB / 255 - mean) / std, with mean {_listed(mean)} and std {_listed(std)}, or UINT8 pixels"
        )
    return np.stack([*np.rint(levels, out=levels).astype(np.uint8)], axis=-1)


def _clip_overshoot(levels: NDArray[np.float32]) -> bool:
    """Clips in place, and says whether little was lost."""
    lost = np.abs(levels.copy() - levels.clip(0, 255, out=levels))
    return bool(lost.max() <= MAX_OVERSHOOT and lost.mean() <= MAX_MEAN_OVERSHOOT)


def _request(text: bytes) -> InferenceRequest:
    # Parsed values take many times their text, so count them first.
    if sum(map(text.count, (b",", b"[", b"{"))) > MAX_OTHER_VALUES:
        raise TooLargeError(
            f"beside one tensor of numbers, the JSON holds over {MAX_OTHER_VALUES:,} values; send one input, "
            f"of at most {MAX_BATCH_IMAGES} images, and any binary data with Inference-Header-Content-Length"
        )
    try:
        return InferenceRequest.model_validate(from_json(text, cache_strings=False))
    except ValidationError as error:
        raise Problem(400, described(error.errors(include_input=False))) from error
    except ValueError as error:
        raise Problem(
            400, f"the body is not valid JSON ({error}); binary data needs Inference-Header-Content-Length"
        ) from error


def _binary(tensor: InputTensor, rest: memoryview) -> memoryview | None:
    """The tensor's binary data, or None if its data is in the JSON."""
    size = tensor.parameters.binary_data_size if tensor.parameters else None
    if (size is None) == (tensor.data is None):
        raise Problem(400, "the input needs either data or binary_data_size; shared memory is not supported")
    if (size or 0) != len(rest):
        raise Problem(400, f"binary_data_size is {size or 0:,}, and {len(rest):,} bytes follow the JSON")
    return None if size is None else rest


def _images(tensor: InputTensor, data: Data, size: Preprocessing) -> Sequence[Image]:
    count, *rest = tensor.shape
    height, width = size.height, size.width
    if tensor.datatype == "BYTES" and rest in ([], [1]):
        _check_count(count)
        return _binary_files(data, count) if isinstance(data, memoryview) else _json_files(tensor.data, count)
    if tensor.datatype == "UINT8" and len(rest) == 1:  # files padded to one length, as DALI takes them
        return [row.data for row in _array(tensor, data)]
    if tensor.datatype == "UINT8" and rest == [height, width, 3]:
        return list(_array(tensor, data))
    if tensor.datatype != "BYTES" and rest == [3, height, width]:
        return list(_array(tensor, data).transpose(0, 2, 3, 1))
    raise BadImageError(
        f"{tensor.datatype} {tensor.shape} is no batch of images for this version; send files as BYTES [N], "
        f"pixels as UINT8 [N, {height}, {width}, 3], or normalised FP32 [N, 3, {height}, {width}]"
    )


def _check_count(images: int) -> None:
    if not images:
        raise BadImageError("the input holds no image")
    if images > MAX_BATCH_IMAGES:
        raise TooLargeError(
            f"the input holds {images:,} images; the limit is {MAX_BATCH_IMAGES}, so split it"
        )


def _array(tensor: InputTensor, data: Data) -> NDArray[Any]:
    _check_count(tensor.shape[0])
    dtype, count = np.dtype(DTYPES[tensor.datatype]), math.prod(tensor.shape)
    if isinstance(data, memoryview):
        if len(data) != (needed := count * dtype.itemsize):
            raise Problem(400, f"the input's shape needs {needed:,} bytes, and its data has {len(data):,}")
        return np.frombuffer(data, dtype).reshape(tensor.shape)
    if count > MAX_JSON_VALUES:
        raise TooLargeError(
            f"a tensor in JSON holds at most {MAX_JSON_VALUES:,} values; send it as binary data, or split it"
        )
    values = data(count).reshape(tensor.shape)
    if dtype != np.uint8:
        return values
    with np.errstate(invalid="ignore"):
        levels = values.astype(np.uint8)
    if not np.array_equal(levels, values):
        raise Problem(400, "UINT8 data must be whole numbers from 0 to 255")
    return levels


def _json_files(data: Any, count: int) -> list[Source]:
    listed = data if isinstance(data, list) and len(data) == count else []
    texts = [item[0] if isinstance(item, list) and len(item) == 1 else item for item in listed]
    if not (texts and all(isinstance(text, str) and text.isascii() for text in texts)):
        raise Problem(400, f"the input's data must be the {count} strings that its shape says, each base64")
    return texts


def _binary_files(data: memoryview, count: int) -> list[Source]:
    files: list[Source] = []
    end = 0
    while len(files) < count and end + LENGTH.size <= len(data):
        start = end + LENGTH.size
        end = start + LENGTH.unpack_from(data, end)[0]
        files.append(data[start:end])
    if len(files) < count or end != len(data):
        raise Problem(400, f"the input's data must be {count} elements, each a 4-byte length and then a file")
    return files


def _listed(values: Sequence[float]) -> str:
    return f"[{', '.join(f'{value:.6g}' for value in values)}]"

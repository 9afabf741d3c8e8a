"""The calls that run the engine."""

import functools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel

from adapters_store.schemas import MAX_BATCH_IMAGES
from modserve.answers import Classification, Failure, Prediction
from modserve.client.access import ServerError
from modserve.client.batches import Batch, Batches
from modserve.client.connections import MAX_CONNECTIONS
from modserve.client.retries import Patience
from modserve.client.session import Model, Session
from modserve.client.steps import Blocking, Emit, Finish, Plan, Start, Step, Stream, call, stream
from modserve.images import Image, encoded
from modulation.errors import ModserveError
from modulation.manifest import MAX_CLASSES, Precision

Extra = TypeVar("Extra")
Result = Classification | Failure

BATCH_IMAGES, BATCH_BYTES = 32, 8 << 20
CONCURRENCY = 4  # the most that the chart's proxy keeps on a domain's own replica


class _Problem(BaseModel):
    status: int
    detail: str


class _Ranking(BaseModel):
    predictions: list[Prediction] = []
    uncertain: bool = False
    error: _Problem | None = None


class _Served(BaseModel):
    version: int
    precision: Precision

    def classification(self, ranking: _Ranking) -> Classification:
        return Classification(ranking.predictions, ranking.uncertain, self.precision, self.version)


class _One(_Served, _Ranking):
    pass


class _Many(_Served):
    results: list[_Ranking]


class _Embedding(_Served):
    embedding: list[float]


@dataclass
class _Job:
    """What the requests of one batch share."""

    domain: str
    top_k: int
    version: int | None  # that of the first answer, if the caller named none
    batches: Batches
    patience: Patience


class Classifying(Session):
    @call
    def classify(
        self, domain: str, image: Image, *, top_k: int = 5, version: int | None = None
    ) -> Plan[Classification]:
        """The image is a path, bytes, an open file, a PIL image or a uint8 array [height, width, 3]."""
        answer = yield from self._one(_One, "classify", domain, image, top_k=top_k, version=version)
        return answer.classification(answer)

    @call
    def embed(self, domain: str, image: Image, *, version: int | None = None) -> Plan[list[float]]:
        """The pooled features, as the domain's head sees them."""
        return (yield from self._one(_Embedding, "embed", domain, image, version=version)).embedding

    @call
    def classify_batch(
        self,
        domain: str,
        images: Iterable[Image],
        *,
        top_k: int = 5,
        version: int | None = None,
        batch_size: int = BATCH_IMAGES,
        concurrency: int = CONCURRENCY,
    ) -> Plan[list[Result]]:
        """Any number of images, in order and all by one version. One that cannot be read fails alone."""
        found: list[Result] = []

        def keep(results: list[Result]) -> Iterable[Step]:
            found.extend(results)
            return ()

        yield from self._all(self._job(domain, images, top_k, version, batch_size), concurrency, keep)
        return found

    @stream
    def classify_each(
        self,
        domain: str,
        images: Iterable[Image],
        *,
        top_k: int = 5,
        version: int | None = None,
        batch_size: int = BATCH_IMAGES,
        concurrency: int = CONCURRENCY,
    ) -> Stream[Result]:
        """As `classify_batch`, with each result as it comes. Images are read only a little ahead."""
        job = self._job(domain, images, top_k, version, batch_size)
        yield from self._all(job, concurrency, lambda results: [Emit(results)])

    def _one(self, model: type[Model], route: str, domain: str, image: Image, **query: Any) -> Plan[Model]:
        if not isinstance(image, bytes):
            image = yield Blocking(functools.partial(encoded, image, not self._local))
        request = self._request("POST", "/v1/domains/{}/" + route, domain, query=query, content=image)
        return self._parsed(model, (yield from self._send(request, changes=False)))

    def _job(self, domain: str, images: Iterable[Image], top_k: int, version: int | None, size: int) -> _Job:
        _check("top_k", top_k, MAX_CLASSES)
        _check("batch_size", size, MAX_BATCH_IMAGES)
        batches = Batches(images, min(size, MAX_CLASSES // top_k), BATCH_BYTES, compress=not self._local)
        return _Job(domain, top_k, version, batches, Patience(self._patience))

    def _all(
        self, job: _Job, concurrency: int, deliver: Callable[[list[Result]], Iterable[Extra]]
    ) -> Generator[Step | Extra, Any, None]:
        """`deliver` takes each request's results, and gives the steps that hand them over."""
        _check("concurrency", concurrency, MAX_CONNECTIONS)
        sent: deque[Any] = deque()
        while batch := (yield Blocking(job.batches.take)):
            # The first answer says which version the rest must name, since a canary is chosen by chance.
            while sent and (job.version is None or len(sent) == concurrency):
                yield from deliver((yield Finish(sent.popleft())))
            sent.append((yield Start(self._batch(job, batch))))
        while sent:
            yield from deliver((yield Finish(sent.popleft())))

    def _batch(self, job: _Job, batch: Batch) -> Plan[list[Result]]:
        files = [file for file in batch if isinstance(file, bytes)]
        results = iter((yield from self._files(job, files)) if files else ())
        return [next(results) if isinstance(file, bytes) else file for file in batch]

    def _files(self, job: _Job, files: list[bytes]) -> Plan[list[Result]]:
        query = {"top_k": job.top_k, "version": job.version}
        parts = [("images", file) for file in files]
        request = self._request("POST", "/v1/domains/{}/classify-batch", job.domain, query=query, files=parts)
        too_much = (413, 504) if len(files) > 1 else ()
        try:
            response = yield from self._send(request, changes=False, patience=job.patience, final=too_much)
        except ServerError as error:
            if error.status == 413 and len(files) == 1:
                return [Failure(str(error), error.status)]
            if error.status not in too_much:
                raise
            # The server, or a proxy before it, takes smaller bodies than most or is slow for these images.
            half, batches = len(files) // 2, job.batches
            if error.status == 413:
                batches.most_bytes = min(batches.most_bytes, sum(map(len, files)) // 2)
            else:
                batches.most_images = min(batches.most_images, half)
            return (yield from self._files(job, files[:half])) + (yield from self._files(job, files[half:]))
        answer = self._parsed(_Many, response)
        job.version = answer.version
        results: list[Result] = []
        for file, ranking in zip(files, answer.results, strict=True):
            if ranking.error is None:
                results.append(answer.classification(ranking))
            elif ranking.error.status == 422 and len(files) > 1:  # its labels did not fit in the answer
                results += yield from self._files(job, [file])
            else:
                results.append(Failure(ranking.error.detail, ranking.error.status))
        return results


def _check(name: str, value: int, most: int) -> None:
    if not 1 <= value <= most:
        raise ModserveError(f"{name} is {value}; use 1 to {most:,}")

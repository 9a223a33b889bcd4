"""One retriever for all episodes: queries that wait together go out as one batch, and none is asked twice."""

import contextlib
import functools
import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import orjson
import urllib3

from opid import OpidError

from .indexes import DenseIndex, SparseIndex, open_corpus
from .options import SearchOptions
from .rows import Row

DEFAULT_URL = "http://127.0.0.1:8000/retrieve"
BATCH = 128
CONNECTIONS = 16  # to a server that takes one query at a time
CACHED_PASSAGES = 100_000


class Hit(NamedTuple):
    document: Row  # only its `contents` can be relied on
    score: float


class Worker(NamedTuple):
    search: Callable[[list[str], int], list[list[Hit]]]
    batch: int


class RetrieverError(Exception):
    """Not an `OpidError`, so that inside an episode it counts as a fault and does not end the run."""


class Retriever:
    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers, self.lock = workers, threading.Lock()
        self.cache: OrderedDict[tuple[str, int], Future[list[Hit]]] = OrderedDict()  # pending queries too
        self.cached_passages = 0
        self.waiting: queue.SimpleQueue[tuple[str, int, Future[list[Hit]]] | None] = queue.SimpleQueue()
        self.threads = [threading.Thread(target=self._work, args=[worker], daemon=True) for worker in workers]
        for thread in self.threads:
            thread.start()

    def search(self, queries: Sequence[str], k: int) -> list[list[Hit]]:
        """Blocks, and may be called from any number of threads."""
        with self.lock:
            futures = [self._submit(query.strip(), k) for query in queries]
        return [future.result() for future in futures]

    def _submit(self, query: str, k: int) -> Future[list[Hit]]:
        future = self.cache.pop((query, k), None)
        self.cached_passages += k * (future is None)
        if future is None or (future.done() and future.exception()):
            future = Future()
            if not self.workers:
                raise RetrieverError("the retriever is closed")
            if query:
                self.waiting.put((query, k, future))
            else:  # the policy's doing, which must not become a server's fault
                future.set_result([])
        self.cache[query, k] = future
        while self.cached_passages > CACHED_PASSAGES:
            self.cached_passages -= self.cache.popitem(last=False)[0][1]
        return future

    def _work(self, worker: Worker) -> None:
        for first in iter(self.waiting.get, None):
            jobs = [first]
            with contextlib.suppress(queue.Empty):
                while len(jobs) < worker.batch:
                    if (job := self.waiting.get_nowait()) is None:
                        self.waiting.put(None)
                        break
                    jobs.append(job)
            try:
                found = worker.search([query for query, _, _ in jobs], max(k for _, k, _ in jobs))
            except Exception as error:
                for _, _, future in jobs:
                    future.set_exception(error)
            else:
                for (_, k, future), hits in zip(jobs, found):
                    future.set_result(hits[:k])

    def close(self) -> None:
        with self.lock:
            for _ in self.workers:
                self.waiting.put(None)
            self.workers = ()
        # A thread that is still inside torch when Python exits aborts the process. A hung server is not waited for.
        deadline = time.monotonic() + 10
        for thread in self.threads:
            thread.join(max(0, deadline - time.monotonic()))


class Server:
    """Search-R1's server takes a list of `queries`, and verl-agent's one `query`."""

    def __init__(self, url: str, options: SearchOptions) -> None:
        self.url, self.pool = url, urllib3.PoolManager(maxsize=CONNECTIONS, timeout=options.timeout)
        self.retries = urllib3.Retry(
            options.tries - 1, backoff_factor=1, status_forcelist=(500, 502, 503, 504), allowed_methods=None
        )

    def workers(self) -> list[Worker]:
        """A real query in each form shows that the server works, and which form it takes."""
        problems: dict[str, None] = {}
        for batched in (True, False):
            try:
                self.search(["Paris"], 1, batched, urllib3.Retry(0))
            except RetrieverError as error:
                problems[str(error)] = None
            else:
                search = functools.partial(self.search, batched=batched, retries=self.retries)
                return [Worker(search, BATCH)] if batched else [Worker(search, 1)] * CONNECTIONS
        raise OpidError("\n".join([*problems, "Start one with `opid retriever`, or check env.urls."]))

    def search(self, queries: list[str], k: int, batched: bool, retries: urllib3.Retry) -> list[list[Hit]]:
        asked: Row = {"queries": queries} if batched else {"query": queries[0]}
        request = asked | {"topk": k, "return_scores": True}
        try:
            reply = self.pool.request("POST", self.url, json=request, retries=retries, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            raise RetrieverError(f"the retriever {self.url} failed: {getattr(error, 'reason', error)}") from None
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            result = orjson.loads(reply.data)["result"]
            if result == [] and len(queries) == 1:  # nothing was found
                result = [[]]
            if reply.status == 200 and len(result) == len(queries):
                return [[_hit(item) for item in items] for items in result]
        raise RetrieverError(f"the retriever {self.url} sent no passages: HTTP {reply.status}, {reply.data[:200]!r}")


def _hit(item: Any) -> Hit:
    document = item.get("document", item)
    if not isinstance(document["contents"], str):
        raise TypeError
    return Hit(document, item.get("score", 0.0))


def open_retriever(options: SearchOptions) -> Retriever:
    if options.retriever == "http":
        return Retriever([worker for url in options.urls or [DEFAULT_URL] for worker in Server(url, options).workers()])
    corpus = open_corpus(options)
    index = SparseIndex(options, corpus) if options.retriever == "bm25" else DenseIndex(options, corpus)

    def search(queries: list[str], k: int) -> list[list[Hit]]:
        return [[Hit(corpus[number], score) for number, score in ranking] for ranking in index.search(queries, k)]

    return Retriever([Worker(search, BATCH)])

"""`opid retriever`: serves an index in the request forms of both Search-R1 and verl-agent."""

import argparse
import contextlib
from collections.abc import Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Annotated, Any

import orjson
from pydantic import BaseModel, Field, ValidationError

from opid import OpidError
from opid.config_file import read_overrides
from opid.reading import explain

from .options import MAX_TOP_K, SearchOptions
from .retriever import Retriever, open_retriever

MAX_BODY = 16 << 20  # bytes
MAX_PASSAGES = 100_000  # in one reply


class Query(BaseModel):
    query: str | None = None
    queries: list[str] | None = None
    topk: Annotated[int, Field(ge=0, le=MAX_TOP_K)] | None = None
    return_scores: bool = False


class Handler(BaseHTTPRequestHandler):
    server: "RetrievalServer"
    timeout = 60  # a stalled client must not keep its thread for ever

    def do_POST(self) -> None:
        status, reply = self.answer()
        body = orjson.dumps({"result" if status == 200 else "error": reply})
        with contextlib.suppress(ConnectionError):  # the client gave up waiting
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def answer(self) -> tuple[int, Any]:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > MAX_BODY:
            return 413 if length else 411, f"send a Content-Length of at most {MAX_BODY}"
        body = self.rfile.read(int(length))
        if self.path != "/retrieve":
            return 404, "post to /retrieve"
        try:
            asked = Query.model_validate_json(body)
        except ValidationError as error:
            return 422, explain(error)
        if (asked.query is None) == (asked.queries is None):
            return 422, "give either `query` or `queries`"
        queries, k = [asked.query or ""] if asked.queries is None else asked.queries, asked.topk or self.server.top_k
        if len(queries) * k > MAX_PASSAGES:
            return 413, f"ask for at most {MAX_PASSAGES} passages at once"
        try:
            found = self.server.retriever.search(queries, k)
        except Exception as error:
            return 500, f"{type(error).__name__}: {error}"
        return 200, [[hit._asdict() if asked.return_scores else hit.document for hit in hits] for hits in found]

    def log_request(self, *_: object) -> None:
        pass


class RetrievalServer(ThreadingHTTPServer):
    request_queue_size = 1024  # a whole batch of episodes may connect at once
    retriever: Retriever
    top_k: int


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="opid retriever", description="Serve the imported corpus over HTTP.")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="options of search, such as retriever=dense")
    parser.add_argument("--host", default="127.0.0.1", help="there is no password: widen it only on a trusted network")
    parser.add_argument("--port", type=int, default=8000, help="8000 by default; 0 picks a free one")
    args = parser.parse_intermixed_args(argv)
    options = SearchOptions.parse(read_overrides(args.overrides))
    if options.retriever == "http":
        raise OpidError("opid retriever serves an index of its own: choose retriever=bm25 or retriever=dense.")
    try:  # before the index, which may take hours to build
        server = RetrievalServer((args.host, args.port), Handler)
    except (OSError, OverflowError) as error:
        raise OpidError(f"cannot listen on {args.host}:{args.port}: {error}. Check --host and --port.") from None
    with server, contextlib.closing(open_retriever(options)) as retriever:
        server.retriever, server.top_k = retriever, options.top_k
        print(f"Serving {options.retriever} at http://{args.host}:{server.server_port}/retrieve", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()

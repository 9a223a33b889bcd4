"""Batching and caching, both kinds of server, `opid retriever`, and dense indexes."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import faiss
import numpy as np
import pytest
import urllib3

import opid
from opid.encoder import Encoder
from opid_envs.search import Search, indexes
from opid_envs.search import retriever as retriever_module
from opid_envs.search.retriever import Hit, Retriever, RetrieverError, Worker

from .helpers import refusal
from .test_search import PASSAGES, QUESTIONS, first_episode, install_small, loopback


@pytest.fixture(autouse=True)
def small(tmp_path, monkeypatch):
    install_small(tmp_path, monkeypatch)


class Echo:
    """A server that takes one request form and returns each query as its passage, until it has a `trouble`."""

    def __init__(self, field):
        self.field, self.asked, self.trouble = field, [], lambda query: None

    def __call__(self, request):
        body = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        if self.field not in body:
            return 422, b'{"detail": "Field required"}'
        self.asked.append(queries := body["queries"] if self.field == "queries" else [body["query"]])
        result = [[{"document": {"contents": query}, "score": 1.0}] for query in queries]
        return self.trouble(queries[0]) or (200, json.dumps({"result": result}).encode())


def test_waiting_queries_share_a_batch_and_repeats_are_asked_once():
    batches, busy, go = [], threading.Event(), threading.Event()

    def search(queries, k):
        batches.append(queries)
        busy.set()
        go.wait()
        return [[Hit({"contents": query}, 1.0)] * k for query in queries]

    asked = [("first", 1), ("a", 1), ("b", 2), ("a", 1), ("first", 1), ("c", 3)]
    with contextlib.closing(Retriever([Worker(search, 8)])) as retriever, ThreadPoolExecutor(8) as pool:
        futures = []
        for query, k in asked:
            futures.append(pool.submit(retriever.search, [query], k))
            busy.wait()
        while retriever.waiting.qsize() < 3:
            time.sleep(0.01)
        go.set()
        assert [future.result() for future in futures] == [[[Hit({"contents": q}, 1.0)] * k] for q, k in asked]
    assert [sorted(batch) for batch in batches] == [["first"], ["a", "b", "c"]]
    assert not any(thread.is_alive() for thread in retriever.threads)


def test_the_cache_forgets_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setattr(retriever_module, "CACHED_PASSAGES", 2)
    asked = []
    with contextlib.closing(Retriever([Worker(lambda queries, k: asked.extend(queries) or [[]], 1)])) as retriever:
        for query in "abacab":
            retriever.search([query], 1)
    assert asked == list("abcb")


@pytest.mark.parametrize("field", ["query", "queries"])
def test_both_kinds_of_server_are_understood(field):
    with loopback(server := Echo(field)) as url:
        retriever = opid.load_suite("search", retriever="http", urls=url).retriever
        found = retriever.search(["x", "Röntgen", " x", " "], 3)
    assert [[hit.document["contents"] for hit in hits] for hits in found] == [["x"], ["Röntgen"], ["x"], []]
    assert sorted(query for batch in server.asked[1:] for query in batch) == ["Röntgen", "x"]


def test_a_passing_error_is_retried():
    with loopback(server := Echo("queries")) as url:
        env, troubles = first_episode(retriever="http", urls=url), [None, (503, b"")]
        server.trouble = lambda query: troubles.pop()
        assert "Doc 1: x" in env.step("<search>x</search>").observation
    assert not troubles


@pytest.mark.parametrize(
    "trouble",
    [
        lambda query: (500, b""),
        lambda query: (200, b"<html>"),
        lambda query: (200, b'{"result": [[{"document": {"contents": null}}]]}'),
        lambda query: (200, b'{"result": [[], []]}'),
        lambda query: time.sleep(1.5),
    ],
    ids=["error", "not json", "no contents", "too many", "hangs"],
)
def test_a_failure_is_raised_and_is_not_cached(trouble):
    with loopback(server := Echo("queries")) as url:
        env = first_episode(retriever="http", urls=url, tries=1, timeout=1)
        server.trouble = trouble
        with pytest.raises(RetrieverError, match=url):
            env.step("<search>x</search>")
        server.trouble = lambda query: None
        assert "Doc 1: x" in env.step("<search>x</search>").observation


def test_an_unreachable_server_stops_the_run_before_a_model_loads(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/retrieve"
        options = [f"out={tmp_path / 'run'}", f"model.name={tmp_path}", "env.retriever=http", f"env.urls={url}"]
        assert f"the retriever {url} failed" in refusal("train", "search", *options)
    assert not (tmp_path / "run").exists()


def test_a_server_that_fails_later_is_a_fault_of_the_set_up(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Search, "parse", lambda *_: opid.Action("<search>x</search>", True))  # a random model cannot
    with loopback(server := Echo("queries")) as url:
        server.trouble = lambda query: query == "x" and (500, b"")
        options = ["env.retriever=http", f"env.urls={url}", "env.tries=1", "rollout.max_faults=1"]
        options += [f"out={tmp_path / 'run'}", f"model.name={tiny_model}", "prompt.max_tokens=1500"]
        message = refusal("evaluate", "search", "method.name=grpo", "rollout.max_tokens=2", *options)
    assert "episodes, first in test" in message and url in message


def test_options_that_would_be_ignored_or_leak_are_refused():
    with pytest.raises(opid.OpidError, match="only with retriever=http"):
        opid.load_suite("search", urls="http://127.0.0.1:1/retrieve")
    with pytest.raises(opid.OpidError, match="no password") as error:
        opid.load_suite("search", retriever="http", urls="http://me:hunter2@127.0.0.1:1/retrieve")
    assert "hunter2" not in str(error.value)


def test_the_command_serves_both_forms_on_loopback():
    command = [sys.executable, "-c", "from opid.cli import main; main()", "retriever", "top_k=2", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")

            def post(body):
                return urllib3.request("POST", url, json=body)

            assert post({"query": "Portugal", "topk": 0}).json() == {"result": [PASSAGES[1:]]}
            [hit], nothing = post({"queries": ["Portugal", "zebra"], "topk": 1, "return_scores": True}).json()["result"]
            assert hit["document"] == PASSAGES[1] and hit["score"] > 0 and nothing == []
            for bad in ({}, [], {"query": 3}, {"queries": "x"}, {"query": "x", "topk": -1}):
                assert post(bad).status == 422
            assert post({"queries": ["x"] * 101, "topk": 1000}).status == 413

            action = "<search>Röntgen of Portugal</search>"
            assert first_episode(retriever="http", urls=url).step(action) == first_episode().step(action)
            assert "cannot listen" in refusal("retriever", "--port", urllib3.util.parse_url(url).port)
        finally:
            server.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(5)
            server.kill()


def test_a_dense_index_resumes_and_ranks_by_inner_product(tiny_model, monkeypatch):
    encoder, encode, encoded = Encoder(tiny_model), Encoder.encode, []
    scores = encoder.encode([f"passage: {row['contents']}" for row in PASSAGES]) @ encoder.encode(["query: wine"])[0]

    def interrupted_once(self, texts):
        encoded.append(len(texts))
        if len(encoded) == 2:
            raise KeyboardInterrupt
        return encode(self, texts)

    monkeypatch.setattr(indexes, "SHARD", 2)
    monkeypatch.setattr(Encoder, "encode", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        opid.load_suite("search", retriever="dense", encoder=tiny_model)
    opid.load_suite("search", retriever="dense", encoder=tiny_model)
    suite = opid.load_suite("search", retriever="dense", encoder=tiny_model)
    assert encoded == [2, 1, 1]
    [hits] = suite.retriever.search(["wine"], 5)
    assert [hit.document for hit in hits] == [PASSAGES[number] for number in np.argsort(-scores)]
    assert [hit.score for hit in hits] == pytest.approx(sorted(scores, reverse=True), abs=1e-5)


def test_an_index_of_something_else_is_refused(tiny_model, tmp_path):
    options = {"retriever": "dense", "encoder": tiny_model, "index": tmp_path / "other.index"}
    with pytest.raises(opid.OpidError, match="cannot read the FAISS index"):
        opid.load_suite("search", **options)
    faiss.write_index(faiss.IndexFlatIP(7), str(options["index"]))
    with pytest.raises(opid.OpidError, match="0 vectors of width 7, but the corpus has 3 passages"):
        opid.load_suite("search", **options)


@pytest.mark.realmodel
def test_e5_finds_passages_that_share_no_word_with_the_query():
    queries = [QUESTIONS[1]["question"], "radiography pioneer", "town famous for fortified drinks"]
    found = opid.load_suite("search", retriever="dense").retriever.search(queries, 1)
    assert [hits[0].document["id"] for hits in found] == ["b", "a", "c"]
    assert opid.load_suite("search").retriever.search(queries[1:], 1) == [[], []]

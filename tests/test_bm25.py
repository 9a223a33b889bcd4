"""BM25 against its formula, and its stemmer against NLTK's. Lucene's own rankings are in test_webshop_vectors.py."""

import math
import random
import re
from pathlib import Path

import pytest
from nltk.stem import PorterStemmer

from opid_envs import bm25
from opid_envs.bm25 import BM25, analyze, stem


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("The Men's RUNNING shoes", ["men", "run", "shoe"]),
        ("slip-on 10.5 1,000 u.s. snake_case end.", ["slip", "10.5", "1,000", "u.", "snake_cas", "end"]),
        ("café®★食品", ["café", "®", "★", "食", "品"]),
        ("it's -- (!)", []),
    ],
)
def test_terms(text, terms):
    assert analyze(text) == terms


def test_stems_equal_nltks():
    sources = "".join(path.read_text("utf-8") for path in Path(random.__file__).parent.glob("[a-d]*.py"))
    words = set(re.findall("[a-z]+", sources.lower()))
    endings = "s ies eed ed ing y ational bli logi fulness alize ement ion ll"
    words |= {word + ending for word in sorted(words)[::20] for ending in endings.split()}
    reference = PorterStemmer(PorterStemmer.MARTIN_EXTENSIONS)
    assert len(words) > 5000
    assert [word for word in words if stem(word) != reference.stem(word)] == []


def test_scores_follow_the_formula():
    index = BM25.of(["red red hat", "blue hat", "sock", "the"])  # a document with no term counts for nothing

    def score(df, tf, length):
        return math.log(1 + (3 - df + 0.5) / (df + 0.5)) * tf / (tf + 0.9 * (0.6 + 0.4 * length / 2))

    documents, scores = zip(*index.search("red hats, hat, unseen", 10))
    assert documents == (0, 1)
    assert scores == pytest.approx([score(1, 2, 3) + 2 * score(2, 1, 3), 2 * score(2, 1, 2)], rel=1e-6)


def test_lengths_that_lucene_stores_alike_tie():
    found = BM25.of("hat" + " x" * (length - 1) for length in (103, 96, 95)).search("hat", 3)
    assert [document for document, _ in found] == [2, 0, 1] and found[0][1] > found[1][1] == found[2][1]


@pytest.mark.parametrize("texts", [[], ["", "the"], ["hat"]])
def test_nothing_to_find(texts, tmp_path):
    BM25.build(texts, tmp_path)
    assert BM25.open(tmp_path).search("sock", 5) == BM25.of(texts).search("", 5) == []


def test_an_index_built_in_blocks_gives_the_head_of_the_full_ranking(tmp_path, monkeypatch):
    rng, words = random.Random(0), [f"w{number}" for number in range(300)]
    texts = [" ".join(rng.choices(words, k=rng.randrange(1, 6))) for _ in range(45_000)]
    monkeypatch.setattr(bm25, "BLOCK", len(texts))
    whole = BM25.of(texts)
    monkeypatch.setattr(bm25, "BLOCK", 7001)
    BM25.build(iter(texts), tmp_path)
    mapped = BM25.open(tmp_path)
    for query in ("w1", "w2 w3 w299"):
        ranking = whole.search(query, len(texts))
        assert {number for number, _ in ranking} == {n for n, t in enumerate(texts) if {*t.split()} & {*query.split()}}
        assert ranking == sorted(ranking, key=lambda hit: (-hit[1], hit[0]))
        assert mapped.search(query, 50) == ranking[:50]
    assert not mapped.documents.flags.writeable

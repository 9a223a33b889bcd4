"""Tree scoring against the plain model, one row at a time."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from opid import scorer as scorer_module
from opid.records import Row, as_tokens
from opid.tree import pack

from .tiny import tiny_model, tiny_scorer


def branching_rows(rng, count):
    """Rows that share prefixes of every length, repeat one another and extend one another."""
    rows, sequences = [], [[]]
    for _ in range(count):
        stem = rng.choice(sequences)
        tokens = stem[: rng.choice([len(stem), rng.randint(0, len(stem))])]
        tokens += [rng.randrange(4) for _ in range(max(2 - len(tokens), rng.choice([0, 1, 5, 90])))]
        cut = rng.randint(max(1, len(tokens) - 9), len(tokens) - 1)
        sequences.append(tokens)
        rows.append(Row(as_tokens(tokens[:cut]), as_tokens(tokens[cut:])))
    return rows


def plain_logp(model, row, temperature):
    tokens = torch.tensor([[*row.prompt, *row.response]])
    return (model(tokens).logits[0, len(row.prompt) - 1 : -1] / temperature).log_softmax(-1)


def assert_same_as_rows(scorer, model, rows):
    expected = []
    for number, row in enumerate(rows):
        logp = plain_logp(model, row, scorer.temperature)
        expected.append((logp[range(len(logp)), row.response.tolist()], -(logp.exp() * logp).sum(1)))
        ((number + 1) * expected[-1][0] + expected[-1][1]).sum().backward()
    for tree in scorer.pack(rows):
        scores = scorer(tree, entropy=True)
        for got, column in ((scores.logp, 0), (scores.entropy, 1)):
            torch.testing.assert_close(got, torch.cat([expected[n][column] for n in tree.rows]), atol=1e-4, rtol=0)
        weights = torch.cat([torch.full((len(rows[n].response),), n + 1.0) for n in tree.rows])
        (weights * scores.logp + scores.entropy).sum().backward()
    for ours, theirs in zip(scorer.parameters(), model.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 1e-4 * theirs.grad.norm() + 1e-4
    torch.testing.assert_close(scorer.score(rows).logp, torch.cat([logp for logp, _ in expected]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(1, 14), st.sampled_from([1, 60, 4096]), st.sampled_from([1.0, 0.6]))
def test_trees_equal_rows_in_values_and_gradients(family, seed, count, budget, temperature):
    scorer = tiny_scorer(family, temperature, budget)
    assert scorer.trees
    assert_same_as_rows(scorer, tiny_model(family), branching_rows(random.Random(seed), count))


def test_chunked_logits_equal_dense_ones(monkeypatch):
    monkeypatch.setattr(scorer_module, "LOGITS_PER_CHUNK", 260 * 3)
    tied = {"tie_word_embeddings": True}
    assert_same_as_rows(tiny_scorer(**tied), tiny_model(**tied), branching_rows(random.Random(0), 8))


@pytest.mark.parametrize(
    ("family", "changes"),
    [("mistral", {"sliding_window": 16}), ("gemma2", {}), ("granite", {"logits_scaling": 4.0})],
)
def test_other_models_take_plain_rows(family, changes):
    scorer = tiny_scorer(family, **changes)
    assert not scorer.trees
    assert_same_as_rows(scorer, tiny_model(family, **changes), branching_rows(random.Random(1), 6))


def test_top_k_and_chosen_ids():
    scorer, rows = tiny_scorer(), branching_rows(random.Random(2), 5)
    expected = torch.cat([plain_logp(tiny_model(), row, 1.0) for row in rows]).topk(3)
    scores = scorer.score(rows, top_k=3)
    assert scores.ids.equal(expected.indices)
    torch.testing.assert_close(scores.ids_logp, expected.values, atol=1e-4, rtol=0)
    count = len(rows[0].response)
    chosen = scorer(scorer.pack(rows[:1])[0], ids=scores.ids[:count]).ids_logp
    torch.testing.assert_close(chosen, expected.values[:count], atol=1e-4, rtol=0)


def test_a_shared_token_is_packed_once_and_the_budget_holds():
    rows = branching_rows(random.Random(3), 30)
    inputs = [(*row.prompt, *row.response[:-1]) for row in rows]
    (whole,) = pack(rows, 10**6)
    assert len(whole.tokens) == len({tokens[: n + 1] for tokens in inputs for n in range(len(tokens))})
    for tree in pack(rows, 120):
        assert len(tree.tokens) <= max(120, *(len(inputs[n]) for n in tree.rows))

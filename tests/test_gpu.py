"""The GPU paths. Without a GPU their indexing is still checked, with plain attention in place of the fused kernel."""

import random

import pytest
import torch
import torch.nn.functional as F

from opid import attention
from opid.attention import RunAttention
from opid.engines import graph_cache
from opid.models import enable_trees
from opid.scorer import Scorer

from .helpers import RL_METHODS, metrics, train
from .test_engine import converse, engine_for
from .test_methods import SKILL05, method
from .test_scorer import branching_rows
from .tiny import tiny_model, tiny_scorer

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and `make gpu-check`")


def plain_ragged_attention(query, key, value, starts, key_starts, most, most_keys, scale, counts=None, causal=True):
    output = torch.full_like(query, torch.nan)  # the kernel leaves rows outside any sequence unwritten
    counts = key_starts.diff() if counts is None else counts
    for start, end, first, count in zip(starts, starts[1:], key_starts, counts):
        assert end - start <= most and count <= most_keys
        if end > start:
            mask = torch.ones(end - start, count, dtype=torch.bool, device=query.device)
            parts = (query[start:end], key[first : first + count], value[first : first + count])
            output[start:end] = F.scaled_dot_product_attention(
                *(part.transpose(0, 1) for part in parts),
                mask.tril(count - (end - start)) if causal else mask,
                scale=scale,
                enable_gqa=True,
            ).transpose(0, 1)
    return output


@pytest.fixture
def without_the_kernel(monkeypatch):
    for module in (attention, graph_cache):
        monkeypatch.setattr(module, "ragged_attention", plain_ragged_attention)


def gap(engine, scorer):
    rows, logps = zip(*converse(engine, talks=20))
    return (torch.tensor([logp for reply in logps for logp in reply]) - scorer.score(rows).logp).abs()


def test_runs_give_the_same_scores_as_blocks(without_the_kernel):
    scorer, rows = tiny_scorer(), branching_rows(random.Random(0), 20)
    expected = scorer.score(rows).logp
    scorer.trees = RunAttention
    torch.testing.assert_close(scorer.score(rows).logp, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"max_batch": 3, "prefill_tokens": 1}], ids=str)
def test_steps_of_fixed_shape_sample_the_policy(without_the_kernel, monkeypatch, options):
    monkeypatch.setattr(graph_cache, "BUCKETS", (0, 16, 64))
    scorer = tiny_scorer(temperature=0.6)
    scorer.trees = RunAttention
    engine = engine_for(scorer, **options)
    assert gap(engine, scorer).max() < 1e-4 and engine.cache.steps


def test_a_wrong_attention_fails_the_check_on_first_use(monkeypatch, caplog):
    monkeypatch.setattr(attention, "as_bias", lambda visible, dtype: torch.zeros_like(visible, dtype=dtype))
    assert enable_trees(tiny_model()) is None and "other numbers than plain rows" in caplog.text


@needs_gpu
@pytest.mark.parametrize("causal", [True, False])
def test_the_kernel_equals_plain_attention(causal):
    query, key, value = (torch.randn(size, heads, 64, device="cuda") for size, heads in ((300, 6), (900, 2), (900, 2)))
    starts, key_starts, counts = (
        torch.tensor(numbers, dtype=torch.int32, device="cuda")
        for numbers in ([0, 1, 1, 200, 300], [600, 0, 300, 0, 0], [290, 7, 250, 100])
    )
    layout = (starts, key_starts, 256, 300, 0.1, counts, causal)
    found = attention.ragged_attention(query.bfloat16(), key.bfloat16(), value.bfloat16(), *layout)
    torch.testing.assert_close(found.float(), plain_ragged_attention(query, key, value, *layout), atol=0.03, rtol=0)


@needs_gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 0.1)])
def test_trees_give_the_gradient_of_rows(dtype, tolerance):
    model, plain = tiny_model("qwen2").cuda(), tiny_model("qwen2").cuda()
    scorers = Scorer(model, enable_trees(model, dtype), dtype, 1.0, 4096), Scorer(plain, None, dtype, 1.0, 0)
    assert scorers[0].trees is (RunAttention if dtype == torch.bfloat16 else attention.BlockAttention)
    for scorer in scorers:
        for tree in scorer.pack(branching_rows(random.Random(0), 60)):
            scorer(tree).logp.sum().backward()
    got, expected = (torch.cat([weight.grad.flatten() for weight in scorer.parameters()]) for scorer in scorers)
    assert (got - expected).norm() < tolerance * expected.norm()


@needs_gpu
@pytest.mark.parametrize(
    ("changes", "recorded"),
    [({}, True), ({"family": "qwen3"}, True), ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, False)],
    ids=str,
)
def test_recorded_steps_sample_the_policy(changes, recorded):
    model = tiny_model(**changes).cuda().bfloat16()
    scorer = Scorer(model, enable_trees(model, torch.bfloat16), torch.bfloat16, 0.6, 4096)
    engine = engine_for(scorer)
    assert gap(engine, scorer).mean() < 0.1
    assert engine.cache.steps and (engine.cache.pool is not None) == recorded


@needs_gpu
@pytest.mark.parametrize("name", [*sorted(RL_METHODS - {"grpo"}), "lora"])
def test_training_and_resuming_in_bf16(toy, tmp_path, name):
    settings = {"opid": [], "skill05": SKILL05, "lora": ["lora.rank=2", "model.recompute=true"]}.get(name, method(name))
    train(*toy, *settings, "steps=1")
    train(*toy, *settings, "eval.after=true")
    lines = metrics(tmp_path / "run")
    assert len(lines) == 2 and all(line["optimizer_steps"] and line["sampler/mean_gap"] < 0.1 for line in lines)


@needs_gpu
def test_retroformer_in_bf16(tiny_model, tmp_path):
    train("tests/retroformer.yaml", f"model.name={tiny_model}", f"out={tmp_path}", "eval.after=true")
    assert metrics(tmp_path / "ppo")[0]["kl"] == pytest.approx(0, abs=0.1) and list(tmp_path.glob("eval/*.json"))


@needs_gpu
@pytest.mark.parametrize("tied", [False, True])
def test_a_head_in_chunks_gives_the_same_gradient(monkeypatch, tied):
    gradients = []
    for logits in (2**27, 2**12):
        monkeypatch.setattr("opid.scorer.LOGITS_PER_CHUNK", logits)
        model = tiny_model(tie_word_embeddings=tied).cuda()
        scorer = Scorer(model, enable_trees(model, torch.bfloat16), torch.bfloat16, 1.0, 4096)
        for tree in scorer.pack(branching_rows(random.Random(0), 60)):
            scores = scorer(tree, entropy=True)
            (scores.logp + scores.entropy).sum().backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in scorer.parameters()]))
    assert (gradients[1] - gradients[0]).norm() < 0.03 * gradients[0].norm()


@needs_gpu
def test_compiled_layers_train_like_plain_ones(toy, tmp_path):
    for name in ("false", "true"):
        train(*toy, "steps=1", f"model.compile={name}", f"out={tmp_path / name}")
    plain, compiled = (metrics(tmp_path / name)[0] for name in ("false", "true"))
    assert compiled["grad_norm"] == pytest.approx(plain["grad_norm"], rel=0.1) and compiled["sampler/mean_gap"] < 0.1

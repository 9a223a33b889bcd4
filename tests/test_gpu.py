"""The GPU paths. Only the mask of the fused attention can be checked without one."""

import random

import pytest
import torch

from opid.attention import FlexTreeAttention
from opid.models import enable_trees
from opid.scorer import Scorer

from .helpers import metrics, train
from .test_scorer import branching_rows
from .tiny import tiny_model, tiny_scorer

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_fused_attentions_mask_gives_the_same_scores():
    scorer, rows = tiny_scorer(), branching_rows(random.Random(0), 20)
    expected = scorer.score(rows).logp
    scorer.trees = FlexTreeAttention
    torch.testing.assert_close(scorer.score(rows).logp, expected, atol=1e-4, rtol=0)


def test_a_wrong_attention_fails_the_check_on_first_use(monkeypatch, caplog):
    from opid import attention

    monkeypatch.setattr(attention, "as_bias", lambda visible, dtype: torch.zeros_like(visible, dtype=dtype))
    assert enable_trees(tiny_model()) is None and "other numbers than plain rows" in caplog.text


@needs_gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 0.1)])
def test_fused_attention_equals_rows_and_does_not_recompile(dtype, tolerance):
    torch.compiler.reset()
    model, plain = tiny_model("qwen2").cuda(), tiny_model("qwen2").cuda()
    scorers = Scorer(model, enable_trees(model, dtype), dtype, 1.0, 4096), Scorer(plain, None, dtype, 1.0, 0)
    assert scorers[0].trees is FlexTreeAttention
    for count in (30, 60, 5, 45, 90):
        rows = branching_rows(random.Random(count), count)
        with torch.compiler.set_stance("default" if count in (30, 60) else "fail_on_recompile"):
            for scorer in scorers:
                scorer.zero_grad()
                for tree in scorer.pack(rows):
                    scorer(tree).logp.sum().backward()
        got, expected = (torch.cat([weight.grad.flatten() for weight in scorer.parameters()]) for scorer in scorers)
        assert (got - expected).norm() < tolerance * expected.norm()


@needs_gpu
@pytest.mark.parametrize("settings", [[], ["lora.rank=2", "model.recompute=true"], ["method.name=ppo"]], ids=str)
def test_training_and_resuming_in_bf16(toy, tmp_path, settings):
    train(*toy, *settings, "steps=1")
    train(*toy, *settings, "eval.after=true")
    assert [line["optimizer_steps"] > 0 and line["sampler/mean_gap"] < 0.1 for line in metrics(tmp_path / "run")] == [
        True
    ] * 2

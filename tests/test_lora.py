import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from opid.records import Row

from .helpers import iterate, metrics, refusal, train, trainer, weights


def logits(model):
    return model(torch.arange(20)[None]).logits


def test_the_reference_is_the_base_model_and_no_copy(toy):
    run = trainer(*toy, "lora.rank=2", "optim.lr=0.02", "optim.minibatch=null")
    rows = [Row(run.agent.chat.encode("some text"), run.agent.chat.encode("more"))]
    initial = run.agent.policy.score(rows).logp
    assert iterate(run, 1)["loss/kl"] == pytest.approx(0, abs=1e-9)
    assert iterate(run, 2)["loss/kl"] > 1e-4
    assert run.reference.policy is run.agent.policy
    assert run.reference.score(rows).logp.equal(initial) and not run.agent.policy.score(rows).logp.equal(initial)
    assert all(weight.requires_grad == ("lora_" in name) for name, weight in run.agent.policy.named_parameters())


def test_a_lora_run_resumes_exactly_and_exports_both_forms(toy, tiny_model, tmp_path):
    settings = [*toy, "lora.rank=2", "optim.lr=0.02"]
    train(*settings, "steps=1")
    train(*settings)
    train(*settings, f"out={tmp_path / 'whole'}")
    assert weights(tmp_path / "run").equal(weights(tmp_path / "whole"))
    assert metrics(tmp_path / "run") == metrics(tmp_path / "whole")

    merged, base = (AutoModelForCausalLM.from_pretrained(folder) for folder in (tmp_path / "run/model", tiny_model))
    assert (logits(merged) - logits(base)).abs().max() > 0.1
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "run/model/adapter")
    torch.testing.assert_close(logits(merged), logits(adapted), atol=1e-4, rtol=0)


@pytest.mark.parametrize("targets", ["nothing_like_it", "lm_head", "embed_tokens"])
def test_bad_targets_are_refused(toy, targets):
    assert "lora.targets" in refusal("train", *toy, "lora.rank=2", f"lora.targets={targets}")

import random

import pytest
import torch

from opid import OpidError
from opid.batch import Pass, Rows, Term
from opid.config import OptimConfig, ZeroConfig
from opid.learner import Learner, minibatches
from opid.losses import clipped_loss

from .helpers import iterate, trainer
from .test_scorer import branching_rows, plain_logp
from .tiny import tiny_model, tiny_scorer


def flat_weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def watch_gradients(learner):
    """A list that gains the gradient of each optimiser step."""
    seen = []

    def record(*_):
        seen.append(torch.cat([parameter.grad.flatten() for parameter in learner.scorer.parameters()]))

    learner.optimizer.inner[0].register_step_pre_hook(record)
    return seen


def ragged():
    rows = branching_rows(random.Random(0), 13)
    return Rows([rows[:1], rows[1:6], rows[6:8], rows[8:]])


def learner_for(**settings):
    learner = Learner(tiny_scorer(budget=100), OptimConfig(**{"grad_clip": 1e9} | settings), ZeroConfig())
    learner.start()
    return learner


@pytest.mark.parametrize("aggregation", ["token_mean", "turn_mean_token_mean"])
@pytest.mark.parametrize("other", ["optim.token_budget=1", "optim.token_budget=400", "model.recompute=true"])
def test_the_gradient_does_not_depend_on_how_the_work_is_cut(toy, aggregation, other):
    gradients = []
    for setting in ("optim.token_budget=99999", other):
        run = trainer(*toy, setting, f"loss.aggregation={aggregation}", "method.distill_weight=0.5", "optim.lr=1e-5")
        gradients.append(watch_gradients(run.learner))
        iterate(run)
    assert len(gradients[0]) > 1
    for whole, cut in zip(*gradients, strict=True):
        assert (whole - cut).norm() < 1e-4 * whole.norm()


def test_each_term_is_a_mean_over_its_own_tokens_even_where_passes_are_skipped():
    batch, learner, model = ragged(), learner_for(minibatch=None), tiny_model()
    some, few = torch.arange(13) % 2 == 0, torch.arange(13) < 3
    terms = [
        Term("some", 1.0, lambda now: -now.logp, turns=some),
        Term("few", 0.5, lambda now: now.logp.square() * now.take(batch.to_tokens(few)), matters=few),
    ]
    seen = watch_gradients(learner)
    reported = learner.update([Pass(batch, terms)], 1, 0)["loss"]

    logp = torch.cat([plain_logp(model, row, 1)[range(len(row.response)), row.response.tolist()] for row in batch.rows])
    loss = -logp[batch.to_tokens(some)].mean() + 0.5 * (logp.square() * batch.to_tokens(few)).mean()
    expected = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(model.parameters()))])
    assert reported == pytest.approx(loss.item(), rel=1e-5)
    assert (seen[0] - expected).norm() < 1e-4 * expected.norm()
    assert batch.old_logp.isnan().tolist() == batch.to_tokens(~(some | few)).tolist()


def test_accelerates_own_accumulation_setting_does_not_scale_the_gradient(monkeypatch):
    def norm():
        work = Pass(ragged(), [Term("likelihood", 1.0, lambda now: -now.logp)])
        return learner_for(minibatch=None).update([work], 1, 0)["grad_norm"]

    expected = norm()
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    assert norm() == expected


def test_old_log_probabilities_are_from_before_the_first_step():
    batch, learner = ragged(), learner_for(minibatch=3, lr=0.05)
    before = learner.scorer.score(batch.rows).logp
    term = Term(
        "policy", 1.0, lambda now: clipped_loss(now.logp, now.old_logp, torch.ones(1), 0.2, 0.2, 3), uses_old_logp=True
    )
    assert learner.update([Pass(batch, [term])], 1, 0)["optimizer_steps"] > 1
    torch.testing.assert_close(batch.old_logp, before, atol=1e-4, rtol=0)


def test_minibatches_hold_each_turn_once_and_each_episode_whole():
    counts = [30, 7, 30, 12, 1, 30, 17]  # 127, a prime
    parts = minibatches(counts, 32, random.Random(0))
    assert len(parts) == 4 and sorted(turn for part in parts for turn in part) == list(range(127))
    for episode in torch.arange(127).split(counts):
        assert any(set(episode.tolist()) <= set(part) for part in parts)
    assert parts != minibatches(counts, 32, random.Random(1))


def test_a_loss_that_is_not_finite_never_reaches_the_weights():
    learner = learner_for(minibatch=None)
    before, broken = flat_weights(learner.scorer), [Pass(ragged(), [Term("bad", 1.0, lambda now: now.logp / 0)])]
    assert learner.update(broken, 1, 0)["skipped_steps"] == 1
    with pytest.raises(OpidError, match="not finite"):
        learner.update(broken * 4, 2, 0)
    assert flat_weights(learner.scorer).equal(before)


def test_bf16_computation_still_moves_the_weights_at_a_tiny_rate(toy):
    run = trainer(*toy, "model.precision=bf16", "optim.lr=1e-6", "optim.weight_decay=0")
    before = flat_weights(run.agent.policy)
    assert 1e-4 < iterate(run)["sampler/max_gap"] < 0.5
    assert (flat_weights(run.agent.policy) != before).double().mean() > 0.8

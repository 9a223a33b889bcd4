from types import SimpleNamespace

import pytest

from opid.batch import Scored
from opid.credit import group_advantage, turn_scores
from opid.losses import clipped_loss, kl_loss
from opid.methods.gigpo import step_returns
from opid.methods.ppo import value_pass

from .helpers import assert_matches, column, vector_cases
from .recorded import Recorded, assert_loss, case_method, method_for

pytestmark = pytest.mark.vectors


@pytest.mark.parametrize("case", vector_cases("grpo.json", "group_advantage"))
def test_group_advantage(case):
    params, recorded = case["params"], Recorded(case)
    batch = recorded.batch
    scores = turn_scores(batch.episodes, params["invalid_penalty"])
    counted = batch.first if params["stats_over"] == "trajectories" else None
    advantage = group_advantage(scores, batch.group, params["divide_by_std"], counted)
    assert_matches(recorded.in_input_order(scores), case, "turn_score")
    assert_matches(recorded.in_input_order(advantage), case, "turn_advantage")

    # Training uses the same numbers, except that an episode alone in its group gets none.
    method = method_for("grpo", **{f"advantage__{name}": value for name, value in params.items()})
    batch.has_peers = recorded.has_peers
    alone = batch.to_turns(batch.group.new_tensor([len(g.episodes) for g in recorded.groups for _ in g.episodes])) == 1
    assert method.outcome_advantage(batch).tolist() == advantage.masked_fill(alone, 0).tolist()


@pytest.mark.parametrize("case", vector_cases("grpo.json", "policy_loss"))
def test_policy_loss(case):
    clips = [case["params"][name] for name in ("clip_low", "clip_high", "dual_clip")]
    assert_loss(case, lambda logp: clipped_loss(logp, column(case, "old_logp"), column(case, "advantage"), *clips))


@pytest.mark.parametrize("case", vector_cases("grpo.json", "kl_loss"))
def test_kl_loss(case):
    assert_loss(case, lambda logp: kl_loss(logp, column(case, "ref_logp"), case["params"]["estimator"]))


@pytest.mark.parametrize("case", vector_cases("grpo.json", "rloo", "gigpo"))
def test_other_outcome_advantages(case):
    params, recorded = case["params"], Recorded(case)
    advantage = recorded.advantage_of(case_method(case["op"], params))
    assert_matches(recorded.per_turn(advantage), case, "turn_advantage")
    if case["op"] == "gigpo":
        returns = step_returns(recorded.batch.episodes, params["gamma"], params["invalid_penalty"])
        assert_matches(recorded.in_input_order(returns), case, "turn_step_return")


@pytest.mark.parametrize("case", vector_cases("grpo.json", "gae"))
def test_gae(case, monkeypatch):
    method, recorded, returns = case_method("ppo", case["params"]), Recorded(case), []
    values = [value for turn in recorded.batch.turns for value in recorded.turns[turn.notes["number"]]["value"]]
    method.critic = SimpleNamespace(score=lambda rows: SimpleNamespace(logp=column(case, "value").new_tensor(values)))
    method.critic_learner = SimpleNamespace(update=lambda *_: {})
    monkeypatch.setattr("opid.methods.ppo.value_pass", lambda batch, values, target, clip: returns.append(target))
    advantage = method.advantage(recorded.it, recorded.batch)
    assert_matches(recorded.in_input_order(advantage, per_token=True), case, "token_advantage")
    assert_matches(recorded.in_input_order(returns[0], per_token=True), case, "token_return")


@pytest.mark.parametrize("case", vector_cases("grpo.json", "value_loss"))
def test_value_loss(case):
    old, batch = column(case, "old_value"), Recorded(case).batch
    (term,) = value_pass(batch, old, column(case, "return"), case["params"]["value_clip"]).terms
    assert_loss(case, lambda values: term.per_token(Scored(slice(None), values, old, None, None)), field="value")

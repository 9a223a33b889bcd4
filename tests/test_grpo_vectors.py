import pytest

from opid.credit import group_advantage, turn_scores
from opid.losses import clipped_loss, kl_loss

from .helpers import assert_matches, column, vector_cases
from .recorded import Recorded, assert_loss, method_for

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
    alone = batch.to_turns(batch.group.new_tensor([len(g.episodes) for g in recorded.groups for _ in g.episodes])) == 1
    assert method.outcome_advantage(batch).tolist() == advantage.masked_fill(alone, 0).tolist()


@pytest.mark.parametrize("case", vector_cases("grpo.json", "policy_loss"))
def test_policy_loss(case):
    clips = [case["params"][name] for name in ("clip_low", "clip_high", "dual_clip")]
    assert_loss(case, lambda logp: clipped_loss(logp, column(case, "old_logp"), column(case, "advantage"), *clips))


@pytest.mark.parametrize("case", vector_cases("grpo.json", "kl_loss"))
def test_kl_loss(case):
    assert_loss(case, lambda logp: kl_loss(logp, column(case, "ref_logp"), case["params"]["estimator"]))

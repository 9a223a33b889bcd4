import pytest

from opid.batch import Scored

from .helpers import assert_matches, column, vector_cases
from .recorded import Recorded, assert_loss, case_method

pytestmark = pytest.mark.vectors


@pytest.mark.parametrize("case", vector_cases("baselines.json", "rlsd_advantage"))
def test_rlsd_advantage(case):
    params = dict(case["params"])
    recorded, mix, end = Recorded(case, params.pop("iteration")), params["mix"], params.pop("decay_iterations")
    method = case_method("rlsd", params | {"mix": [[0, mix], [end, 0]] if end else mix})
    assert_matches(recorded.advantage_of(method), case, "token_advantage")
    assert_matches(recorded.in_input_order(method.outcome_advantage(recorded.batch)), case, "turn_outcome_advantage")
    assert recorded.it.metrics["skill/mix"] == pytest.approx(case["expected"]["effective_mix"])


def assert_distills(case, method):
    recorded, old_logp = Recorded(case), column(case, "old_logp")
    term = method.distill_term(recorded.it, recorded.batch)
    assert term.turns.all()
    assert_loss(case, lambda logp: term.per_token(Scored(slice(None), logp, old_logp, None, None)))


@pytest.mark.parametrize("name", ["sdar", "opsd", "grpo_opsd"])
@pytest.mark.parametrize("case", vector_cases("baselines.json", "gated_loss"))
def test_gated_loss(case, name):
    assert_distills(case, case_method(name, {"loss": "gated", "beta": case["params"]["beta"]}))


@pytest.mark.parametrize("case", vector_cases("baselines.json", "skill_sd_loss"))
def test_skill_sd_loss(case):
    assert_distills(case, case_method("skill_sd", {}))

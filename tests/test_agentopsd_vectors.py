import json

import pytest

from opid import Task

from .helpers import assert_matches, vector_cases
from .recorded import Recorded, bank_source, case_method

pytestmark = pytest.mark.vectors


@pytest.mark.parametrize("case", vector_cases("agentopsd.json", "reshape"))
def test_reshape(case):
    method, recorded = case_method("agentopsd", case["params"]), Recorded(case)
    batch, advantage = recorded.batch, recorded.advantage_of(method)
    priors = recorded.in_input_order(batch.to_turns(method.priors(batch)))[recorded.in_input_order(batch.first)]
    assert_matches(priors, case, "trajectory_prior")
    assert_matches(recorded.in_input_order(method.outcome_advantage(batch)), case, "turn_outcome_advantage")
    if case["params"]["granularity"] == "turn":
        assert_matches(recorded.per_turn(advantage), case, "turn_advantage")
    else:
        assert_matches(advantage, case, "token_advantage")


@pytest.mark.parametrize("case", vector_cases("agentopsd.json", "retrieve"))
def test_retrieve(case, tmp_path):
    (tmp_path / "skill_mapping.json").write_text(json.dumps(case["input"]["index"]))
    for name, text in case["input"]["files"].items():
        (tmp_path / name).write_text(text)
    by, query = case["params"]["by"], case["params"]["query"]
    retrieval = by if by in ("keywords", "all") else "type"
    source = bank_source(tmp_path, retrieval=retrieval, whole_words=False, uncovered="general")
    assert source.text(Task("id", query, query)) == case["expected"]["skill_text"]

import asyncio
from types import SimpleNamespace

import pytest

from opid import Episode, Task, Turn
from opid.methods.opid import distill_loss
from opid.skills.analyzer import AnalyzerOptions, ModelAnalyzer

from .helpers import assert_matches, column, flat, vector_cases
from .recorded import Recorded, assert_loss, case_method

pytestmark = pytest.mark.vectors


@pytest.mark.parametrize("case", vector_cases("opid.json", "advantage"))
def test_advantage(case):
    method, recorded = case_method("opid", case["params"]), Recorded(case)
    batch, advantage = recorded.batch, recorded.advantage_of(method)

    assert recorded.in_input_order([turn.notes["route"] for turn in batch.turns]) == flat(
        case["expected"]["turn_route"]
    )
    assert_matches(recorded.in_input_order(method.outcome_advantage(batch)), case, "turn_outcome_advantage")
    assert_matches(advantage, case, "token_advantage")


@pytest.mark.parametrize("case", vector_cases("opid.json", "distill_loss"))
def test_distill_loss(case):
    old_logp, params = column(case, "old_logp"), case["params"]
    gap = column(case, "teacher_logp") - old_logp
    routed = column(case, "routed").bool()
    assert_loss(case, lambda logp: distill_loss(logp, old_logp, gap, params["mode"], params["clip"]), counted=routed)


@pytest.mark.parametrize("case", vector_cases("opid.json", "analyze"))
def test_analyze(case):
    asked = []

    class Scripted(ModelAnalyzer):
        async def ask(self, it, prompt, episode):
            asked.append(prompt)
            return case["input"]["replies"][len(asked) - 1]

    episode = Episode(Task("id", "type", "text"), turns=[Turn("seen") for _ in range(case["input"]["turn_count"])])
    analyzer = Scripted(AnalyzerOptions(**case["params"]), None, None)
    analysis = asyncio.run(analyzer.analyze(SimpleNamespace(count=lambda *_: None), episode))

    assert len(asked) == case["expected"]["attempts"]
    found = analysis and {
        "episode_skill": analysis.episode_skill,
        "step_skills": {str(turn): skill for turn, skill in analysis.step_skills.items()},
    }
    assert found == case["expected"]["analysis"]

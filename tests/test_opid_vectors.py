import asyncio
from types import SimpleNamespace

import pytest
import torch

from opid import Episode, Task, Turn
from opid.batch import Scored
from opid.methods.opid import distill_loss
from opid.skills.analyzer import AnalyzerOptions, ModelAnalyzer

from .helpers import assert_matches, column, flat, vector_cases
from .recorded import Recorded, assert_loss, method_for

pytestmark = pytest.mark.vectors


@pytest.mark.parametrize("case", vector_cases("opid.json", "advantage"))
def test_advantage(case):
    shared = ("invalid_penalty", "divide_by_std")
    settings = {f"{'advantage' if name in shared else 'method'}__{name}": v for name, v in case["params"].items()}
    method, recorded = method_for("opid", **settings), Recorded(case)
    batch = recorded.batch
    batch.has_peers = torch.ones_like(batch.first)  # the vectors give a lone episode its raw score

    # At a ratio of 1, the policy term is minus the advantage.
    zeros = torch.zeros_like(batch.old_logp)
    advantage = -method.terms(recorded.it, batch)[0].per_token(Scored(torch.arange(len(zeros)), *[zeros] * 4))

    assert recorded.in_input_order([turn.notes["route"] for turn in batch.turns]) == flat(
        case["expected"]["turn_route"]
    )
    assert_matches(recorded.in_input_order(method.outcome_advantage(batch)), case, "turn_outcome_advantage")
    assert_matches(recorded.in_input_order(advantage, per_token=True), case, "token_advantage")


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

import json

import pytest

from opid.cli import main

from .endpoint import endpoint, free_port
from .helpers import metrics, refusal, train


def hosted(toy, url):
    return [*toy, "model.name=scripted", "engine.name=openai", f"engine.base_url={url}", "engine.backoff=0"]


def test_a_hosted_model_is_evaluated_on_a_chat_transcript(toy, tmp_path):
    with endpoint(lambda prompt: "wait é! and more") as server:
        main(["evaluate", *hosted(toy, server.url), "env.stop=!"])
    assert json.loads((tmp_path / "run/eval/test.json").read_text())["n"] == 7
    longest = max((request["messages"] for request in server.requests), key=len)
    assert [message["role"] for message in longest[:3]] == ["user", "assistant", "user"]
    assert "win game" in longest[0]["content"] and longest[1]["content"] == "wait é!"
    assert len({request["seed"] for request in server.requests}) == len(server.requests)


def test_an_endpoints_failure_is_a_fault_and_an_empty_reply_is_a_turn(toy, tmp_path):
    with endpoint(lambda prompt: 500 if "win game 3" in prompt else "") as server:
        main(["evaluate", *hosted(toy, server.url)])
    result = json.loads((tmp_path / "run/eval/test.json").read_text())
    assert result["n"] == 6 and [fault["id"] for fault in result["faults"]] == ["test/3"]


def test_a_hosted_model_must_answer_and_cannot_be_trained(toy):
    settings = hosted(toy, f"http://127.0.0.1:{free_port()}/v1")
    assert "connection failed" in refusal("evaluate", *settings)
    assert "no weights to train" in refusal("train", *settings)


def test_a_sampler_far_from_the_trainer_stops_the_run(toy, tmp_path):
    assert "not sampling the policy" in refusal("train", *toy, "engine.name=tests.toy:HotEngine")
    assert metrics(tmp_path / "run") == []


def test_importance_weights_are_the_capped_ratio_of_trainer_to_sampler(toy, tmp_path):
    """The sampler reports half the true probability, so each weight is 2 until the cap binds."""
    settings = [*toy, "engine.name=tests.toy:HotEngine", "rollout.max_sampler_gap=9", "steps=1", "optim.minibatch=null"]
    norms = []
    for cap in ("null", "1.5", "5"):
        train(*settings, "loss.entropy_weight=0", f"loss.importance_cap={cap}", f"out={tmp_path / cap}")
        norms.append(metrics(tmp_path / cap)[0]["grad_norm"])
    assert [norm / norms[0] for norm in norms] == pytest.approx([1, 1.5, 2], rel=1e-3)

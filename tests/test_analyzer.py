import asyncio
import collections
import itertools
import json
import re
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opid import Analysis
from opid.client import ChatClient, EndpointOptions
from opid.episodes import episodes_path, load_groups
from opid.skills.analysis import parse_analysis
from opid.skills.analyzer import SHAPE, shorten

from .endpoint import ANALYSIS, endpoint, free_port
from .helpers import metrics, refusal, train, weights

KEY = "sk-not-a-real-key"


def llm(url, *more):
    return ["method.skills.name=llm", f"method.skills.base_url={url}", "method.skills.backoff=0", *more]


def test_the_analyzer_sees_every_turn_and_its_cost_is_logged(toy, tmp_path, monkeypatch):
    with endpoint(key=KEY) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        train(*toy, "steps=1", "method.skills.name=llm")
    prompts = [request["messages"][0]["content"] for request in server.requests]
    for episode in (episode for group in load_groups(episodes_path(tmp_path / "run", 1)) for episode in group.episodes):
        texts = [episode.task.text, episode.final_observation, *(turn.text for turn in episode.turns)]
        assert any(all(text in prompt for text in texts) for prompt in prompts)
        assert episode.analysis == Analysis("Roll.", {0: "Start."}, "It played.")
    (line,) = metrics(tmp_path / "run", timings=True)
    assert [line[f"analyzer/{name}"] for name in ("calls", "prompt_tokens", "completion_tokens")] == [8, 800, 80]
    assert line["analyzer/seconds"] > 0 and line["analyzer/wait"] > 0
    assert {request["temperature"] for request in server.requests} == {0.4}
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


def test_the_grounding_of_hindsight_in_its_episodes_commands_is_logged(toy, tmp_path):
    def quoting(prompt):
        """An episode skill made of the episode's own commands, and a step skill that shares no word with them."""
        commands = dict.fromkeys(re.findall(r"(?s)\nResponse: (.*?)\nDiscounted return", prompt))
        return json.dumps({"episode_skill": " ".join(commands) + " .", "step_skills": {"0": "unrelated wording"}})

    with endpoint(quoting) as server:
        train(*toy, *llm(server.url, "steps=1", "rollout.max_tokens=32"))
    (line,) = metrics(tmp_path / "run")
    assert line["skill/episode_grounding"] > 0.99 and 0.3 < line["skill/step_grounding"] < 0.35  # 1 - ln 2 is the least


def test_a_cached_analysis_is_not_paid_for_twice(toy, tmp_path):
    with endpoint() as server:
        settings = llm(server.url, f"method.skills.cache={tmp_path / 'cache'}", "steps=1")
        train(*toy, *settings)
        train(*toy, *settings, f"out={tmp_path / 'again'}")
    assert len(server.requests) == metrics(tmp_path / "again")[0]["analyzer/cached"] == 8
    assert weights(tmp_path / "again").equal(weights(tmp_path / "run"))


def test_a_flaky_server_is_survived_and_each_kind_of_fault_counted(toy, tmp_path):
    script = itertools.chain([429, 500, 3.0, None, ANALYSIS[:40]], itertools.repeat(f"<think>{{}}</think>{ANALYSIS}"))
    with endpoint(lambda _: next(script)) as server:
        train(*toy, *llm(server.url, "method.skills.timeout=2", "steps=1"))
    (line,) = metrics(tmp_path / "run")
    kinds = ("rate_limited", "server_errors", "timeouts", "empty", "unparsed", "analyzed")
    assert [line[f"analyzer/{kind}"] for kind in kinds] == [1] * 6


def test_a_model_that_copies_the_sample_is_asked_afresh(toy, tmp_path):
    def copycat(prompt):
        """As SmolLM2 does, it copies again whenever it is reminded of the sample."""
        asked[prompt.strip()] += 1
        return ANALYSIS if prompt.count(SHAPE) == 1 and asked[prompt.strip()] > 1 else SHAPE

    asked = collections.Counter()
    with endpoint(copycat) as server:
        train(*toy, *llm(server.url, "steps=1"))
    (line,) = metrics(tmp_path / "run")
    assert line["analyzer/unparsed"] > 0 and line["analyzer/analyzed"] == 1


@pytest.mark.parametrize(
    ("reply", "cause"),
    [("No JSON.", "No JSON."), (SHAPE, "repeats the sample's placeholder"), (500, "500"), (400, "400")],
)
def test_a_run_whose_analyses_all_fail_stops_at_once(toy, tmp_path, reply, cause):
    with endpoint(lambda _: reply) as server:
        message = refusal("train", *toy, *llm(server.url))
    assert "0% of 8 analyses" in message and cause in message
    assert metrics(tmp_path / "run") == []


def test_a_run_whose_analyses_mostly_fail_stops_soon_and_keeps_its_work(toy, tmp_path):
    script = itertools.cycle([ANALYSIS, 400, 400, 400])
    with endpoint(lambda _: next(script)) as server:
        assert "25% of 8 analyses succeeded in iteration 3" in refusal("train", *toy, *llm(server.url), "steps=9")
    assert (tmp_path / "run/checkpoints/000002").is_dir()


def test_a_bad_endpoint_stops_the_run_before_a_model_loads(toy, tmp_path, monkeypatch):
    def message(*settings):
        text = refusal("train", *toy, "model.name=/no/such/model", *settings)
        assert KEY not in text and not (tmp_path / "run").exists()
        return text

    assert "Set OPENAI_BASE_URL and OPENAI_API_KEY" in message("method.skills.name=llm")
    assert "connection failed" in message(*llm(f"http://127.0.0.1:{free_port()}/v1"))
    assert "should look like" in message(*llm("127.0.0.1:8080"))
    assert "api_key" in message("method.skills.name=llm", f"method.skills.api_key={KEY}")
    assert "not the key itself" in message("method.skills.name=llm", f"method.skills.api_key_env={KEY}")
    assert "password" in message(*llm(f"http://me:{KEY}@127.0.0.1/v1"))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with endpoint(key="another") as server:
        assert "refused the key (HTTP 401). Set OPENAI_API_KEY" in message(*llm(server.url))
    with endpoint(models=("one", "two")) as server:
        assert "serves 2 models" in message(*llm(server.url))
        assert "no such model" in message(*llm(server.url, "method.skills.model=three"))


def test_concurrency_is_bounded(tmp_path):
    live, most = set(), []

    def answer(prompt):
        live.add(threading.get_ident())
        time.sleep(0.1)
        most.append(len(live))
        live.remove(threading.get_ident())
        return prompt

    async def ask_all(url):
        client = ChatClient(EndpointOptions(base_url=url, concurrency=3), "scripted", tmp_path, "", "")
        replies = await asyncio.gather(*(client.ask([str(n)], {"max_tokens": 9}, lambda *_: None) for n in range(9)))
        await client.close()
        return replies

    with endpoint(answer) as server:
        assert asyncio.run(ask_all(server.url)) == list("012345678")
    assert 1 < max(most) <= 3


def test_the_policy_can_be_its_own_analyzer(toy, tmp_path):
    """A random model writes no JSON, so each episode gets both attempts."""
    train(*toy, "steps=1", "method.skills.name=self", "method.skills.max_tokens=4", "method.min_analyzed=0")
    (line,) = metrics(tmp_path / "run")
    assert line["analyzer/calls"] == line["analyzer/unparsed"] == 16 and line["analyzer/analyzed"] == 0


@pytest.mark.parametrize(
    "reply",
    [
        f"In the shape {SHAPE}: {ANALYSIS}",
        f'<think>{{"episode_skill": "A draft."}}</think>\n{ANALYSIS}',
        f'Perhaps {{"episode_skill": "A draft."}}</think>\n{ANALYSIS}',
        ANALYSIS.replace('{"0"', '{"1": " ", "2": null, "3": ["x"], "0"'),
    ],
)
def test_echoes_drafts_and_blanks_are_not_skills(reply):
    assert parse_analysis(reply, 6, 1) == Analysis("Roll.", {0: "Start."}, "It played.")


@pytest.mark.parametrize("reply", ['{"episode_skill": null}', f"<think>{ANALYSIS}", SHAPE, "{" * 5000])
def test_replies_without_an_analysis_are_refused(reply):
    with pytest.raises(ValueError, match="episode_skill"):
        parse_analysis(reply, 6, 1)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["{", "}", '"', "\\", ",", "</think>", "```", "é", " ", "word", "\n"])).map("".join))
def test_any_skill_text_survives_parsing(text):
    skill = f"a{text}z"
    reply = json.dumps({"episode_skill": skill, "step_skills": {"1": skill}})
    for wrapped in (reply, f"Here it is:\n{reply}", f"<think>Hmm.</think>{reply}"):
        assert parse_analysis(wrapped, 2, 5) == Analysis(skill, {1: skill})


def test_a_long_episode_keeps_every_turn():
    texts = shorten(["short", "a" * 900 + "b" * 900, "c" * 5000], 205)
    assert texts[0] == "short" and texts[1].startswith("aaa") and texts[1].endswith("bbb")
    assert 190 < sum(map(len, texts)) <= 205

"""Seeded properties of the parsers: what is well formed comes back, and the rest is refused in the parser's own way."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opid import OpidError, Suite
from opid.config_file import load_config
from opid.plugins import find
from opid.reading import read_yaml
from opid.skills.analysis import parse_analysis
from opid.skills.bank import load_bank, split_front_matter
from opid.spark.text import MEMO_SECTIONS, section
from opid.spark.writer import parse_memo, parse_skill
from opid_envs.alfworld.engine import Room
from opid_envs.alfworld.game import GameFile

from .test_alfworld import FILE, GRAMMAR, PLAN, PROBLEM

seeded = settings(derandomize=True, deadline=None, database=None)
STYLES = st.sampled_from(["reasoned", "tagged", "bare"])
TAGS = [f"<{slash}{tag}>" for tag in ("think", "action", "ACTION", "search", "answer") for slash in ("", "/")]


def soup(*pieces):
    """Text made of a format's own marks, in any order, with anything at all between them."""
    return st.lists(st.sampled_from([*pieces, " ", "\n", "\r\n", "é", "İ"]) | st.text(max_size=2), max_size=25).map(
        "".join
    )


def bare_suite(name):
    """Parsing needs no data."""
    return object.__new__(find("env", name) if name else Suite)


@pytest.mark.parametrize("name", ["", "alfworld", "webshop", "search", "hotpotqa", "terminal"])
@seeded
@given(soup(*TAGS, "Search[", "Finish[", "]", "go"), STYLES)
def test_any_reply_gives_an_action(name, reply, style):
    text, valid = bare_suite(name).parse(reply, style)
    assert isinstance(text, str) and isinstance(valid, bool)
    if valid and (style != "bare" or name == "search"):
        assert any(tag in reply.lower() for tag in ("</action>", "</search>", "</answer>"))


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("", "{}"),
        ("alfworld", "go to {}"),
        ("webshop", "click[{}]"),
        ("search", "<search>{}</search>"),
        ("hotpotqa", "Search[{}]"),
        ("terminal", "echo {}"),
    ],
)
@seeded
@given(st.text("abé 1&'\\{", min_size=1).map(lambda text: f"x{text}y"), STYLES)
def test_an_action_survives_being_written_and_read(name, form, words, style):
    suite, action = bare_suite(name), form.format(words)
    assert suite.parse(suite.write_reply(action, style), style) == (action, True)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["0", "1", "7", "-1", "²", "title", "principle", "odd"]), inner, max_size=4)
    ),
    max_leaves=6,
)


@seeded
@given(soup("{", "}", '"', '"episode_skill": "a"', "```", "</think>", ",", "'"), JSON, JSON, st.integers(0, 2))
def test_any_reply_gives_a_usable_analysis_or_is_refused(noise, skill, steps, most):
    with contextlib.suppress(ValueError):
        analysis = parse_analysis(noise + json.dumps({"episode_skill": skill, "step_skills": steps}), 2, most)
        assert analysis.episode_skill.strip().encode()
        assert len(analysis.step_skills) <= most and all(0 <= turn < 2 for turn in analysis.step_skills)
        assert all(text.strip() for text in analysis.step_skills.values())


@seeded
@given(
    st.permutations(MEMO_SECTIONS), st.lists(st.text("ab-*é \n`", min_size=1), min_size=9, max_size=9), st.booleans()
)
def test_a_memo_keeps_each_section_in_any_order(titles, bodies, windows):
    written = {title: f"x{body}y" for title, body in zip(titles, bodies)}
    reply = "<think>### Draft\n</think>Here:\n" + "\n".join(f"### {title}\n{body}" for title, body in written.items())
    memo = parse_memo(reply.replace("\n", "\r\n") if windows else reply, 1)
    assert {title: section(memo, title) for title in titles} == written


@seeded
@given(
    soup("---\n", "name: ", "description: ", "[", "*a", "!!x ", "2027-13-45", "```", "<think>", "### ", *MEMO_SECTIONS)
)
def test_any_reply_gives_a_memo_and_a_skill_file_or_is_refused(reply):
    with contextlib.suppress(ValueError):
        assert all(f"### {title}" in parse_memo(reply, 1) for title in MEMO_SECTIONS)
    with contextlib.suppress(ValueError):
        front, _ = split_front_matter(parse_skill(f"---\n{reply}\n---\nText.", "Own name", "Own words.", ()))
        assert set(read_yaml(front, "")) == {"name", "description"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@settings(seeded, max_examples=300)
@given(
    st.sampled_from(["grammar", "pddl_problem"]), st.floats(0, 1), st.integers(0, 50), st.text("() a?\n", max_size=3)
)
def test_a_damaged_game_file_can_be_played_or_is_named(folder, field, place, cut, inserted):
    text = {"grammar": GRAMMAR, "pddl_problem": PROBLEM}[field]
    start = int(place * len(text))
    (folder / "game").write_text(json.dumps(json.loads(FILE) | {field: text[:start] + inserted + text[start + cut :]}))
    try:
        room = Room(GameFile(folder / "game").game())
    except OpidError as error:
        assert str(folder / "game") in str(error)
        return
    for command in [*room.reset().commands, *PLAN, "look", "inventory"]:
        assert room.step(command).observation


@seeded
@given(st.randoms(use_true_random=False), st.sampled_from([" ", "\r\n\t"]))
def test_the_order_and_spacing_of_a_games_facts_do_not_matter(folder, rng, gap):
    state, _, goal = PROBLEM.removeprefix("(:init").partition("(:goal")
    facts = [f"({fact.split(')')[0]})" for fact in state.split("(")[1:]]
    rng.shuffle(facts)
    problem = f"(:init {' '.join(facts)})".replace(" ", gap) + f"(:goal{goal}"
    (folder / "game").write_text(json.dumps(json.loads(FILE) | {"pddl_problem": problem}))
    room = Room(GameFile(folder / "game").game())
    room.reset()
    assert [room.step(command).success for command in PLAN] == [False] * 5 + [True]


@seeded
@given(
    st.dictionaries(
        st.sampled_from(["general_skills", "task_specific_skills", "common_mistakes", "task_keywords"]), JSON
    )
)
def test_any_json_gives_a_bank_or_is_named(folder, content):
    (folder / "bank.json").write_text(json.dumps(content))
    try:
        bank = load_bank(folder / "bank.json")
    except OpidError as error:
        assert "bank.json" in str(error)
    else:
        assert bank.general or bank.mistakes or bank.specific


KEYS = ["out", "seed", "steps", "model", "method", "method.skills", "method.base", "env", "optim.lr", "eval.splits"]
KEYS += ["extends", "when", "rollout", "prompt.template", "replay", "model.name", "method.name"]


@settings(seeded, max_examples=200)
@given(st.sampled_from(KEYS), JSON)
def test_any_value_gives_a_config_or_is_refused(folder, key, value):
    (folder / "mine.yaml").write_text(json.dumps({"model": "nano", "env": "household"} | {key: value}))
    with contextlib.suppress(OpidError):
        assert load_config(folder / "mine.yaml").out.is_absolute()

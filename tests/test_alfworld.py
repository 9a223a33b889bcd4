import io
import json
import random
import tarfile
import zipfile
from collections import Counter

import pytest

import opid
from opid import Episode, OpidError, Turn
from opid.cli import main
from opid_envs.alfworld.rules import SEARCH_SKILL, read_goal

from .helpers import real_suite, refusal, vector_file
from .test_search import loopback

GAME = "json_2.1.1/train/pick_heat_then_place_in_recep-Egg-None-Shelf-1/trial_1/game.tw-pddl"
GRAMMAR = (
    '"rhs": "Your task is to: put a hot egg in shelf."\n"move {o} to {r}"\ntemplate :: "help";\nfeedback :: "\nNo.\n";'
)
PROBLEM = """(:init (atLocation agent1 door)
    (receptacleType Shelf_bar_a ShelfType) (receptacleAtLocation Shelf_bar_a left)
    (receptacleType Shelf_bar_b ShelfType) (receptacleAtLocation Shelf_bar_b right)
    (receptacleType Microwave_bar_a MicrowaveType) (receptacleAtLocation Microwave_bar_a back)
    (openable Microwave_bar_a)
    (objectType Egg_bar_a EggType) (pickupable Egg_bar_a) (heatable Egg_bar_a) (inReceptacle Egg_bar_a Shelf_bar_a)
    (canContain ShelfType EggType))
    (:goal (and (objectType ?o EggType) (receptacleType ?r ShelfType) (isHot ?o) (inReceptacle ?o ?r)))"""
FILE = json.dumps({"solvable": True, "grammar": GRAMMAR, "pddl_problem": PROBLEM})
PLAN = ["go to shelf 2", "take egg 1 from shelf 2", "go to microwave 1", "heat egg 1 with microwave 1", "go to shelf 1"]
PLAN += ["move egg 1 to shelf 1"]


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("OPID_DATA", str(tmp_path / "data"))
    monkeypatch.delenv("ALFWORLD_DATA", raising=False)
    return tmp_path / "data"


def install(tmp_path, content=FILE):
    with zipfile.ZipFile(tmp_path / "games.zip", "w") as archive:
        archive.writestr(GAME, content)
    main(["data", "alfworld", "--from", str(tmp_path / "games.zip")])
    return opid.load_suite("alfworld")


def play(suite, task, actions):
    env, episode = suite.open(task), Episode(task)
    step = env.reset()
    for action in actions:
        episode.turns.append(Turn(*suite.show(step), action=action))
        step = env.step(action)
    episode.success = step.success
    return episode


def play_carefully(suite, task, turns):
    env = suite.open(task)
    step, player, actions = env.reset(), suite.demonstrator(task, env, random.Random(0), 0), []
    while not step.done and len(actions) < turns:
        actions.append(player.act(*suite.show(step)).lessons[player.skills])
        step = env.step(actions[-1])
    return play(suite, task, actions)


@pytest.mark.vectors
@pytest.mark.realdata
def test_recorded_episodes_match_the_official_engine():
    recorded = vector_file("alfworld.json.xz") or pytest.skip("alfworld.json.xz is not in $OPID_VECTORS")
    suite = real_suite("alfworld")
    assert recorded["episodes"]
    for episode in recorded["episodes"]:
        env = suite.open(suite.task(episode["task"]))
        for expected in episode["steps"]:
            step = env.reset() if expected["command"] is None else env.step(expected["command"])
            got = {"observation": step.observation, "commands": step.commands, "won": step.success}
            assert got == {name: expected[name] for name in got}, episode["task"]


@pytest.mark.realdata
def test_the_splits_are_whole_and_the_holdout_is_apart():
    suite, tuning = real_suite("alfworld"), real_suite("alfworld", holdout=200)
    assert [len(suite.tasks(split)) for split in ("train", "valid_seen", "valid_unseen")] == [3553, 140, 134]
    assert len(tuning.tasks("dev")) == 200
    assert sorted(tuning.tasks("train") + tuning.tasks("dev"), key=lambda task: task.id) == suite.tasks("train")


@pytest.mark.parametrize(
    ("name", "split"), [("household", "test"), pytest.param("alfworld", "valid_seen", marks=pytest.mark.realdata)]
)
def test_the_rules_read_the_true_goal_and_following_them_wins(name, split):
    suite = real_suite(name)
    for task in suite.tasks(split):
        assert read_goal(task) == suite.open(task).game.goal
        episode = play_carefully(suite, task, 120)
        assert episode.success, task.id
        assert suite.analyze(episode, 5).step_skills == {}


def test_household_is_balanced_and_always_the_same():
    suite, again = opid.load_suite("household"), opid.load_suite("household")
    assert set(Counter(task.type for task in suite.tasks("test")).values()) == {50}
    assert suite.tasks("test") == again.tasks("test")
    openings = {
        split: {suite.open(task).reset().observation for task in suite.tasks(split)} for split in ("dev", "test")
    }
    assert len(openings["test"]) == 300 and not openings["test"] & openings["dev"]
    assert not any(suite.open(task).reset().done for task in suite.tasks("test"))


def test_a_game_is_won_once_and_junk_changes_nothing(root, tmp_path):
    suite = install(tmp_path)
    env = suite.open(suite.tasks("train")[0])
    assert "you see a microwave 1, a shelf 2, and a shelf 1." in env.reset().observation
    assert env.step("Go to shelf 2").observation == "Nothing happens."
    assert [env.step(action).reward for action in [*PLAN, "look"]] == [0, 0, 0, 0, 0, 10, 0]


def test_the_rule_analyzer_marks_the_turns_that_missed(root, tmp_path):
    suite = install(tmp_path)
    actions = ["go to shelf 1", "look", PLAN[0], "inventory", PLAN[1], "move egg 1 to shelf 2"]
    analysis = suite.analyze(play(suite, suite.tasks("train")[0], actions), 5)
    assert analysis.step_skills == {1: SEARCH_SKILL, 3: "Now take egg 1 from shelf 2.", 5: "Now go to microwave 1."}
    assert analysis.episode_skill == "Find the egg and take it. Heat it with the microwave. Move it to the shelf."


def test_missing_data_says_how_to_get_it(root):
    assert "Run `opid data alfworld`" in refusal("train", "miniature/alfworld", "model.name=/no/such/model")


def test_alfworld_data_is_honoured(root, tmp_path, monkeypatch):
    (tmp_path / "own" / GAME).parent.mkdir(parents=True)
    (tmp_path / "own" / GAME).write_text(FILE)
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path / "own"))
    assert [task.text for task in opid.load_suite("alfworld").tasks("train")] == ["put a hot egg in shelf."]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FILE[:99], "not a usable"),
        (FILE.replace("move {o} to", "put {o} in/on"), "before ALFWorld 0.4"),
        ("[]", "usable"),
    ],
    ids=["cut off", "old wording", "not a game"],
)
def test_a_bad_game_is_named(root, tmp_path, content, message):
    with pytest.raises(OpidError, match=f"trial_1.*{message}"):
        install(tmp_path, content).tasks("train")


def test_the_games_are_downloaded_once(root, tmp_path, monkeypatch):
    install(tmp_path)
    monkeypatch.setenv("OPID_DATA", str(tmp_path / "downloaded"))
    with loopback(lambda request: (200, (tmp_path / "games.zip").read_bytes())) as address:
        monkeypatch.setattr("opid_envs.alfworld.suite.GAMES_URL", f"{address}/games.zip")
        main(["data", "alfworld"])
    main(["data", "alfworld"])
    assert len(opid.load_suite("alfworld").tasks("train")) == 1


def test_a_bad_import_leaves_the_data_as_it_was(root, tmp_path):
    install(tmp_path)
    with tarfile.open(tmp_path / "escape.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../../escaped"), io.BytesIO())
    (tmp_path / "empty").mkdir()
    assert "cannot unpack" in refusal("data", "alfworld", "--from", tmp_path / "escape.tar")
    assert "holds no json_2.1.1" in refusal("data", "alfworld", "--from", tmp_path / "empty")
    assert not list(tmp_path.rglob("escaped")) and (root / "alfworld" / GAME).read_text() == FILE

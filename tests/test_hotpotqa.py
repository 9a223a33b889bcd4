import json

import pytest

import opid
from opid.cli import main
from opid_envs.hotpotqa import suite as suite_module

from .helpers import real_suite, refusal, train
from .test_search import QUESTIONS, import_files, jsonl, loopback
from .test_search_data import parquet

RIVER = ["The Tagus is a river.", *(f" Fact {n}." for n in range(4)), " The RIVER ends at Lisbon."]
ROWS = [
    {
        "question": "In which sea does the river of Lisbon end?",
        "answer": "the Atlantic Ocean",
        "type": "bridge",
        "context": [["Tagus", RIVER], ["Lisbon (city)", ["A city."]], ["TAGUS", ["A ship."]]],
    },
    {"question": "Is Porto larger than Faro?", "answer": "yes", "type": "comparison", "context": [["Porto", ["Big."]]]},
]
OFFICIAL = json.dumps(ROWS).encode()


@pytest.fixture
def small(tmp_path, monkeypatch):
    monkeypatch.setenv("OPID_DATA", str(tmp_path / "data"))
    files = {"hotpot_dev_distractor_v1.json": OFFICIAL, "hotpot_dev_fullwiki_v1.json": OFFICIAL}
    files |= {"nq_train.jsonl": jsonl(QUESTIONS), "notes.json": b"{\n}"}
    import_files(tmp_path / "small", files, name="hotpotqa")


def play(*actions, **options):
    suite = opid.load_suite("hotpotqa", **options)
    env = suite.open(suite.tasks("test")[0])
    env.reset()
    return [env.step(action) for action in actions]


def seen(*actions, **options):
    return [step.observation for step in play(*actions, **options)]


def test_search_opens_a_page_or_suggests_titles(small):
    assert seen("Search[tagus]", "search[ TAGUS ]", "Search[Lisbon]", "Search[Porto]") == [
        "The Tagus is a river. Fact 0. Fact 1. Fact 2. Fact 3.",
        "A ship.",
        "No page has the title [Lisbon]. Similar titles: Lisbon (city)",
        "No page has the title [Porto]. None is close.",
    ]
    assert seen("Search[Porto]", pages="pooled") == ["Big."]


def test_lookup_steps_through_the_open_page(small):
    first, second = "(Result 1 / 2) The Tagus is a river.", "(Result 2 / 2) The RIVER ends at Lisbon."
    river, page = "Lookup[River]", "Search[Tagus]"
    assert "No page is open" in seen(river)[0]
    assert seen(page, river, river, river)[1:] == [first, second, "No more results on this page."]
    assert seen(page, river, "Search[nothing]", river)[-1] == second
    assert seen(page, river, page, river)[-1] == seen(page, river, "Lookup[fact]", river)[-1] == first
    assert seen(page, "Lookup[ends\N{NO-BREAK SPACE}at]")[-1] == "(Result 1 / 1) The RIVER ends at Lisbon."


def test_finish_pays_f1_once_and_success_is_an_exact_match(small):
    [part], [strict] = play("Finish[Atlantic]"), play("Finish[Atlantic]", reward="em")
    assert (part.reward, part.score, part.done, part.success) == (2 / 3, 2 / 3, True, False)
    assert (strict.reward, strict.score) == (0, 2 / 3)
    wasted, right, again = play("Atlantic Ocean", *["Finish[Atlantic Ocean.]"] * 2)
    assert not wasted.done and "not a command" in wasted.observation
    assert (right.reward, right.success, again.reward) == (1, True, 0)


@pytest.mark.parametrize(
    ("reply", "style", "action"),
    [
        ("<think>Not Finish[x].</think><action>Search[A [b]]</action>", "reasoned", ("Search[A [b]]", True)),
        ("<action>Search[Tagus]</action>", "reasoned", ("Search[Tagus]", False)),
        ("<action>I will Lookup[sea] now</action>", "tagged", ("Lookup[sea]", False)),
        ("<action>Open Tagus</action>", "tagged", ("Open Tagus", False)),
        ("Thought 1: Hm.\nAction 1: Search[Tagus]\nAction 2: Finish[x]", "tagged", ("Search[Tagus]", False)),
        (" Finish[yes]\n", "bare", ("Finish[yes]", True)),
        ("", "bare", ("", False)),
    ],
)
def test_parsing(small, reply, style, action):
    assert opid.load_suite("hotpotqa").parse(reply, style) == action


def test_borrowed_questions_leave_the_test_split_until_a_training_file_comes(small, tmp_path):
    assert "set env.borrow" in refusal("train", "hotpotqa", "env.borrow=0", f"out={tmp_path / 'run'}")
    suite = opid.load_suite("hotpotqa", borrow=1)
    [trained], [tested] = suite.tasks("train"), suite.tasks("test")
    assert {trained.type, tested.type} == set(json.loads(suite.bank.read_bytes())["task_specific_skills"])
    columns = [row | {"context": dict(zip(("title", "sentences"), zip(*row["context"])))} for row in ROWS]
    import_files(tmp_path / "hub", {"train-00000.parquet": parquet(columns)}, name="hotpotqa")
    suite = opid.load_suite("hotpotqa", borrow=1)
    assert len(suite.tasks("test")) == 2
    assert list(suite.tables["train"]) == list(suite.tables["test"])


def test_a_broken_row_is_named_and_changes_nothing(small, tmp_path):
    (path := tmp_path / "dev.json").write_text(json.dumps([ROWS[1], ROWS[0] | {"context": ["Tagus"]}]))
    assert f"{path}, row 2: `context`" in refusal("data", "hotpotqa", "--from", path)
    assert seen("Search[TAGUS]") == ["A ship."]


def test_the_official_files_download(tmp_path, monkeypatch):
    monkeypatch.setenv("OPID_DATA", str(tmp_path))
    files = {"/hotpot_train_v1.1.json": json.dumps(ROWS[:1]).encode(), "/hotpot_dev_distractor_v1.json": OFFICIAL}
    with loopback(lambda request: (200, files[request.path])) as address:
        monkeypatch.setattr(suite_module, "URL", address)
        main(["data", "hotpotqa"])
    assert [len(opid.load_suite("hotpotqa").tasks(split)) for split in ("train", "test")] == [1, 2]


def test_the_bundled_config_trains_and_evaluates(small, tiny_model, tmp_path):
    options = ["method.name=grpo", "steps=1", "env.holdout=0", "env.borrow=1", "eval.every=0", "rollout.tasks=1"]
    options += ["rollout.max_tokens=4", "prompt.max_tokens=1500"]
    train("hotpotqa", f"model.name={tiny_model}", f"out={tmp_path / 'run'}", *options)
    assert json.loads((tmp_path / "run/eval/test.json").read_bytes())["turns"] == 6


@pytest.mark.realdata
def test_every_real_page_opens_and_every_answer_wins():
    suite = real_suite("hotpotqa")
    assert suite.tasks("test")
    for task in suite.tasks("test")[:100]:
        env, row = suite.open(task), suite.row(task)
        for title, sentences in row["pages"]:
            assert env.step(f"Search[{title}]").observation.startswith(sentences[0].strip())
        assert env.step(f"Finish[{row['answers'][0]}]").success

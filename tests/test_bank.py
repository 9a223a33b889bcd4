"""Skill banks: their three layouts, retrieval, the ID/OOD split, `opid skills` and `opid data skills`."""

import asyncio
import contextlib
import functools
import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from opid import Analysis, OpidError, Task
from opid.cli import main
from opid.config_file import load_config
from opid.data import data_root
from opid.episodes import episodes_path, load_groups
from opid.rollout import Actor
from opid.skills import published
from opid.skills.bank import load_bank
from opid.suite import open_suite

from .helpers import metrics, refusal, train
from .recorded import bank_source

OOD = "rollout.held_out_types=look_at_obj_in_light,pick_heat_then_place_in_recep,pick_two_obj_and_place"
ONE = {"principle": "Do it."}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / next(iter(files)) if next(iter(files)) == "bank.json" else folder


@functools.cache
def household():
    suite = open_suite(load_config("demo").env)
    tasks = suite.tasks("dev")
    suite.tasks = lambda split: tasks  # listing the 6,000 training games again for each test would be slow
    return suite


def household_source(*overrides, **options):
    settings = [f"method.skills.{name}={value}" for name, value in options.items()]
    config = load_config("demo", ["method.name=skill05", *overrides, *settings])
    source = config.method.resolve("method")[1].open_source(config, household())
    asyncio.run(source.check())
    return source


def test_a_json_bank_is_worded_with_the_fields_that_it_has(tmp_path):
    full = {"skill_id": 1, "title": "Look", "principle": "Open it.", "when_to_apply": "If shut.", "votes": 3}
    mistakes = [
        {"description": "Looping.", "why_it_happens": "Unused.", "how_to_avoid": "Stop."},
        {"description": "Haste."},
    ]
    bank = {"general_skills": [full], "query_type_skills": {"odd": [full, ONE | {"title": None}]}}
    source = bank_source(write(tmp_path, {"bank.json": "\ufeff" + json.dumps(bank | {"common_mistakes": mistakes})}))
    specific = "For this kind of task:\n- Look: Open it. When: If shut.\n- Do it."
    general = "Look: Open it.\n\nMistakes to avoid:\n- Mistake: Looping. Instead: Stop.\n- Mistake: Haste."
    assert source.text(Task("id", "odd", ""), general=False) == specific
    assert source.text(Task("id", "odd", "")) == f"{specific}\n\n{general}"


def test_a_folder_of_skill_files(tmp_path):
    files = {
        "general_skills/care/SKILL.md": "Take care.\n\n---\n\nAlways.",
        "odd/SKILL.md": "---\r\nname: odd one\r\ndescription: For odd games\r\nkeywords: [three]\r\n---\r\n# Odd\r\n",
        "even/b/SKILL.md": "---\n---\nSecond.",
        "even/a/SKILL.md": "---\ntags: {any: thing}\n---\nFirst.",
    }
    source = bank_source(write(tmp_path, files))
    assert source.text(Task("id", "even", "")) == "Take care.\n\n---\n\nAlways.\n\nFirst.\n\nSecond."
    assert source.bank.specific["odd"] == [("odd one", "# Odd", "odd one. For odd games")]
    assert bank_source(tmp_path, retrieval="keywords").text(Task("id", "even", "Game Three"), general=False) == "# Odd"


def test_keywords_are_whole_words_and_a_category_appears_once(tmp_path):
    index = {
        "skill_files": {"hats": "hats.md"},
        "task_to_skill": {"hat": "hats", "cap": "hats"},
        "task_keywords": {"hat": ["Hat"], "cap": ["cap"]},
    }
    source = bank_source(write(tmp_path, {"skill_mapping.json": index, "hats.md": "Size it."}), retrieval="keywords")
    assert source.text(Task("id", "any", "a hat or a cap.")) == "Size it."
    with pytest.raises(OpidError, match="no specific skill for tasks of the type any, such as id"):
        source.text(Task("id", "any", "that cape"))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"bank.json": '{\n"general_skills": [,]}'}, "bank.json, line 2: not valid JSON"),
        ({"bank.json": '{"task_specific_skills": {"a": [], "a": []}}'}, "bank.json: the key 'a' appears twice"),
        ({"bank.json": "{}".encode("utf-16")}, "bank.json is not UTF-8"),
        ({"bank.json": [ONE]}, "bank.json, top level: this should be an object"),
        ({"bank.json": {"skills": [ONE]}}, "bank.json holds no skills"),
        ({"bank.json": {"general_skills": [ONE, "text"]}}, "bank.json, general_skills[1]: this should be an object"),
        ({"bank.json": {"general_skills": [{"text": "x"}]}}, "general_skills[0]: a skill needs a title or a principle"),
        ({"bank.json": {"task_specific_skills": {"a": [{"title": []}]}}}, "task_specific_skills.a[0].title"),
        ({"bank.json": {"common_mistakes": [{"mistake_id": "e"}]}}, "common_mistakes[0]: a mistake needs"),
        ({"bank.json": {"general_skills": [ONE], "task_keywords": {"a": ["b"]}}}, "bank.json, task_keywords.a"),
        ({"skill_mapping.json": {}}, "skill_mapping.json, skill_files: Field required"),
        ({"skill_mapping.json": {"skill_files": {"a": "a.md"}}}, "skill_files.a: a.md is not a file"),
        ({"skill_mapping.json": {"skill_files": {"a": "../a.md"}}, "../a.md": "x"}, "inside the bank's folder"),
        ({"skill_mapping.json": {"skill_files": {"a": "a.md"}}, "a.md": " \n"}, "skill_files.a: a.md is empty"),
        ({"skill_mapping.json": {"skill_files": {"a": "a"}, "task_to_skill": {"t": "b"}}, "a": "x"}, "task_to_skill.t"),
        ({"a/SKILL.md": "---\nname: a\n---\n"}, "a/SKILL.md holds no text"),
        ({"a/SKILL.md": "---\nname: a\nkeywords: [b\n---\nText."}, "a/SKILL.md, line 3"),
        ({"notes.txt": "x"}, "holds no skills"),
    ],
)
def test_a_malformed_bank_is_refused_with_its_file_and_entry(tmp_path, files, message):
    assert message in refusal("skills", "show", write(tmp_path / "bank", files))


def test_an_uncovered_type_is_reported_before_a_model_loads(toy, tmp_path, capsys):
    path = write(tmp_path, {"bank.json": {"general_skills": [ONE], "task_specific_skills": {"even": [ONE]}}})
    settings = [*toy, "method.name=agentopsd", f"method.skills.path={path}", "steps=1"]
    assert "for tasks of the type odd" in refusal("train", *settings, "model.name=absent")
    assert "Did you mean even?" in refusal("train", *settings, "method.skills.categories.odd=evn")
    train(*settings, "method.skills.categories.odd=even", f"out={tmp_path / 'mapped'}")
    assert "odd" not in capsys.readouterr().err
    train(*settings, "method.skills.uncovered=general")
    assert capsys.readouterr().err.count("of the type odd") == 1


@pytest.mark.parametrize("retrieval", ["type", "keywords"])
def test_the_bundled_bank_gives_each_household_task_its_own_plan(retrieval):
    source = household_source(retrieval=retrieval)
    for task in household().tasks("dev"):
        assert source.specific(source.bank, task)[-1] == source.bank.specific[task.type][0]


def test_ood_skills_never_reach_training():
    source = household_source(OOD, retrieval="all")
    tasks = {task.type: task for task in household().tasks("dev")}
    seen, unseen = tasks["pick_and_place_simple"], tasks["pick_heat_then_place_in_recep"]
    assert "Cool it" in source.text(seen) and "Heat it" not in source.text(seen)
    assert "Heat it" in source.text(unseen, evaluating=True) and "Cool it" not in source.text(unseen, evaluating=True)
    with pytest.raises(OpidError, match="holds out its type"):
        source.text(unseen)
    with pytest.raises(OpidError, match="held_out_types, which is empty"):
        household_source(ood_path="tests/toy_bank.json")


def test_held_out_types_are_evaluated_with_the_ood_bank_and_never_trained_with_it(toy, tmp_path, monkeypatch):
    ood = write(tmp_path, {"bank.json": {"task_specific_skills": {"odd": [{"principle": "Secret."}]}}})
    settings = [
        "method.skills.path=tests/toy_bank.json",
        f"method.skills.ood_path={ood}",
        "method.skills.retrieval=all",
    ]
    played, play = set(), Actor.play

    def recording(actor, task, seed, skills):
        played.add((task.id.partition("/")[0], task.type, skills.bank))
        return play(actor, task, seed, skills)

    monkeypatch.setattr(Actor, "play", recording)
    train(*toy, "method.name=skill05", *settings, "rollout.held_out_types=odd", "eval.after=true", "steps=1")
    assert {view for view in played if view[0] == "test" and view[2]} == {
        ("test", "even", "Roll low."),
        ("test", "odd", "Secret."),
    }
    assert {text for split, _, text in played if split == "train"} <= {"", "Roll low.", "Roll low.\n\nKeep rolling."}
    result = json.loads((tmp_path / "run/eval/test.skills.json").read_text())
    assert (result["id"]["n"], result["ood"]["n"]) == (4, 3)


def test_a_bank_built_from_hindsight_trains_another_run(toy, tmp_path, monkeypatch):
    def analyze(suite, episode, max_step_skills):
        return Analysis(f"{'Won' if episode.success else 'Lost'} a {episode.task.id.partition('/')[0]} game.")

    monkeypatch.setattr("tests.toy.Toy.analyze", analyze)
    run = tmp_path / "run"
    train(*toy, "rollout.tasks=5", "eval.every=1", "eval.after=true")
    main(["skills", "build", str(run)])
    for skills in load_bank(run / "skills.json").specific.values():
        assert [skill.text for skill in skills] == ["Won a train game.", "Lost a train game."]
    assert "exists already" in refusal("skills", "build", run)

    settings = ["method.name=sdar", f"method.skills.path={run / 'skills.json'}", "steps=1"]
    train(*toy, *settings, f"out={tmp_path / 'next'}")
    assert metrics(tmp_path / "next")[0]["skill/turns"] == 1
    assert "Lost a train" in load_groups(episodes_path(tmp_path / "next", 1))[0].episodes[0].turns[0].notes["bank"]
    assert "no saved hindsight" in refusal("skills", "build", tmp_path / "next")
    train(*toy, "rollout.split=test", "steps=1", f"out={tmp_path / 'leaky'}")
    assert "evaluation split" in refusal("skills", "build", tmp_path / "leaky")
    assert "not a run folder" in refusal("skills", "build", tmp_path)


@contextlib.contextmanager
def serving(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"mirror=http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_published_banks_are_downloaded_checked_and_found_by_name(tmp_path, monkeypatch):
    content = Path("tests/toy_bank.json").read_bytes()
    bank = published.Published("owner/repository/commit", "toy", hashlib.sha256(content).hexdigest())
    monkeypatch.setattr(published, "BANKS", {"some/toy": bank})
    monkeypatch.setenv("OPID_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert "opid data skills" in refusal("skills", "show", "some/toy")
    with serving(write(tmp_path / "site", {"index.html": ""})) as mirror:
        assert "/owner/repository/commit/memory_data/toy.json" in refusal("data", "skills", mirror)
        write(tmp_path / "site" / bank.repository, {bank.file: content + b" "})
        assert "checksum" in refusal("data", "skills", mirror)
        write(tmp_path / "site" / bank.repository, {bank.file: content})
        main(["data", "skills", mirror])
    assert bank_source("some/toy").text(Task("id", "odd", ""), general=False) == "Roll high."

    monkeypatch.setenv("OPID_DATA", str(tmp_path / "other"))
    assert "holds no published bank" in refusal("data", "skills", "--from", tmp_path / "site")
    main(["data", "skills", "--from", str(tmp_path / "site" / bank.repository)])
    assert (tmp_path / "other/skills/some/toy.json").read_bytes() == content


def needs_published():
    if not all((data_root() / "skills" / f"{name}.json").exists() for name in published.BANKS):
        pytest.skip("the published banks are not in the data root. Run `opid data skills`.")


@pytest.mark.realdata
def test_every_published_bank_loads_whole():
    needs_published()
    sizes = {}
    for name, file in published.BANKS.items():
        bank = published.find_bank(name)
        assert hashlib.sha256(bank.path.read_bytes()).hexdigest().startswith(file.sha256)
        sizes[name] = (len(bank.general), sum(map(len, bank.specific.values())), len(bank.mistakes))
    assert list(sizes.values()) == [
        *[(12, 32, 11), (15, 39, 12), (10, 20, 11)],
        *[(12, 16, 11), (12, 22, 11), (15, 23, 12), (15, 16, 12)],
    ]


@pytest.mark.realdata
def test_the_published_banks_cover_the_task_types():
    needs_published()
    expected = ["pick_and_place", "look_at_obj_in_light", "clean", "heat", "cool", "pick_and_place"]
    source, tasks = household_source(path="skillrl/alfworld"), household().tasks("dev")[:6]
    assert [source.category(source.bank, task.type) for task in tasks] == expected
    source = household_source(OOD, path="skill05/alfworld_id", ood_path="skill05/alfworld_ood")
    assert [source.category(source.ood_bank, task.type) for task in tasks[1::2]] == [*expected[1:4:2], "pick_two_obj"]
    source = bank_source("skillrl/search")
    assert source.category(source.bank, "musique") == "multi_hop_reasoning"


@pytest.mark.realmodel
def test_embedding_retrieval_finds_skills_by_meaning(tmp_path):
    skills = {
        "warm": "Warm food up in the microwave.",
        "wash": "Rinse dirty dishes in the sink.",
        "lamp": "Switch on a light.",
    }
    bank = {"task_specific_skills": {name: [{"principle": text}] for name, text in skills.items()}}
    source = bank_source(write(tmp_path, {"bank.json": bank}), retrieval="embedding", top_k=1)
    tasks = ["heat some egg", "put a clean plate away", "examine the book with the desklamp"]
    assert [source.text(Task(text, "any", text)) for text in tasks] == list(skills.values())


def test_text_that_the_terminal_cannot_show_is_escaped(tmp_path):
    (tmp_path / "SKILL.md").write_text("Go to the caf\u00e9.", encoding="utf-8")
    command = [sys.executable, "-m", "opid", "skills", "show", tmp_path / "SKILL.md"]
    assert rb"Go to the caf\xe9." in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})

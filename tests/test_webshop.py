"""Importing and playing WebShop, on a made-up catalogue in the published format."""

import contextlib
import functools
import gzip
import http.server
import json
import lzma
import shutil
import sys
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import opid
from opid.cli import main
from opid.skills.bank import load_bank
from opid_envs.webshop import install, listings
from opid_envs.webshop.goals import KEYWORDS, split_as_skill05

from .helpers import refusal, train

KINDS = ["shirt", "boot", "lamp", "cable"]


def tables(count=40):
    products, mined, written, nouns = [], {}, {}, {}
    for number in range(count):
        asin, kind = f"B{count - number:09d}", KINDS[number % 4]
        options = {"Color": [{"value": "Red"}, {"value": "navy/white "}], "Style": None}
        products.append(
            {"asin": asin, "name": f"Sturdy {kind} no{number}", "full_description": "Née in 1990.", "brand": "x"}
            | {"small_description": "washable", "pricing": "$1,012.50" if number == 1 else "$12.50 - $18"}
            | {"customization_options": options, "query": f" {kind.title()}s", "product_category": "A \u203a B"}
        )
        wish = {"instruction": f"Find me a {kind} no{number}.", "instruction_attributes": ["washable"]}
        mined[asin], nouns[asin] = wish | {"attributes": ["sturdy"]}, [kind]
        written[asin] = [
            wish | {"instruction_options": ["red"]},
            wish | {"instruction_attributes": [], "instruction_options": []},
        ]
    return {"items_shuffle": products, "items_ins_v2": mined, "items_human_ins": written, "title_nouns": nouns}


def save(folder, tables, size="_1000"):
    folder.mkdir(exist_ok=True)
    for name, table in tables.items():
        (folder / f"{name}{size}.json").write_text(json.dumps(table, indent=1, ensure_ascii=False), "utf-8")
    return folder


def import_from(source, *options):
    main(["data", "webshop", *options, "--from", str(source)])


def contents():
    suite = opid.load_suite("webshop")
    return suite.goals, [suite.catalogue.product(number) for number in range(len(suite.catalogue))]


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("OPID_DATA", str(tmp_path / "data"))
    return save(tmp_path / "source", tables())


@pytest.fixture
def suite(source):
    import_from(source)
    return opid.load_suite("webshop")


@pytest.fixture
def no_spacy(monkeypatch):
    monkeypatch.setitem(sys.modules, "spacy", None)
    install.tagger.cache_clear()


def open_goal(suite, words):
    return suite.open(suite.task(str(next(n for n, goal in enumerate(suite.goals) if words in goal.text))))


def test_a_purchase_is_paid_once(suite):
    env = open_goal(suite, "no0. with color: red")
    env.step("search[no0]")
    page, commands = suite.show(env.step("click[B000000040]"))
    assert page.startswith(
        "'Back to Search' [SEP] '< Prev' [SEP] 'color' [SEP] 'red' [SEP] 'navy | white' [SEP] "
        "'Sturdy shirt no0' [SEP] 'Price: $12.5 to $18.0' [SEP] "
    )
    assert commands[-3:] == ["click[buy now]", "click[red]", "click[navy | white]"]
    env.step("click[red]")
    bought = env.step("click[buy now]")
    assert (bought.reward, bought.score, bought.done, bought.success) == (10, 1, True, True)
    for action in ("click[buy now]", "search[boot]"):
        later = env.step(action)
        assert (later.observation, later.reward, later.done) == (bought.observation, 0, True)
    assert suite.show(env.reset())[0] == "'Search'"


def test_episodes_share_a_catalogue_but_no_state(suite):
    first, second = (open_goal(suite, "no0. with color: red") for _ in range(2))
    for action in ("search[no0]", "click[b000000040]"):
        first.step(action), second.step(action)
    first.step("click[red]")
    step = second.step("click[buy now]")
    assert (step.score, step.reward, step.success) == (2 / 3, 0, False)
    assert first.step("click[buy now]").success and first.catalogue is second.catalogue


def test_ties_go_by_asin_and_back_doors_are_plain_words(suite):
    env = open_goal(suite, "no0")
    assert env.step("search[shirt]").commands[2:] == [f"click[b{number:09d}]" for number in range(4, 41, 4)]
    for query in ("<r>", "<c>", "<a> x", " "):
        assert "Total results: 0" in env.step(f"search[{query}]").observation


def test_the_full_catalogue_has_human_goals_and_the_papers_dev_split(source):
    import_from(save(source, tables(1600), size=""), "catalogue=full")
    suite = opid.load_suite("webshop", catalogue="full", split="paper")
    assert (suite.options.goals, suite.options.goal_seed) == ("human", 233)
    assert {split: len(suite.tasks(split)) for split in suite.splits} == {"train": 100, "dev": 1000, "test": 500}
    assert "Find me a boot no1" in [goal.text for goal in suite.goals]  # too dear for a price cap
    with pytest.raises(opid.OpidError, match="goals: human"):
        opid.load_suite("webshop", catalogue="full", goals="synthetic")


def test_results_name_their_split(suite, tiny_model, tmp_path, capsys):
    small = ["rollout.max_turns=2", "rollout.max_tokens=4", "steps=1", "eval.limit=2", "method.name=grpo"]
    train("webshop", f"model.name={tiny_model}", f"out={tmp_path / 'run'}", *small)
    result = json.loads((tmp_path / "run/eval/test.json").read_text())
    assert result["n"] == 2
    wanted = {"name": "webshop", "catalogue": "small", "goals": "synthetic", "goal_seed": 0, "split": "disjoint"}
    assert wanted.items() <= result["settings"]["env"].items()
    assert "[env.split=disjoint]" in capsys.readouterr().out


def test_skill05s_split_thins_only_the_type_other():
    goals = [SimpleNamespace(text="a shirt" if number % 10 == 0 else "a snack") for number in range(3000)]
    split = split_as_skill05(goals, lambda texts: np.random.default_rng(0).normal(size=(len(texts), 8)))
    counts = {name: Counter(goals[index].text for index in indices) for name, indices in split.items()}
    assert counts == {"train": {"a shirt": 150, "a snack": 1000}, "test": {"a shirt": 150, "a snack": 100}}
    assert max(split["test"]) < 1500 <= min(split["train"])


def test_the_bank_covers_every_type(suite):
    assert set(load_bank(suite.bank).specific) == {*KEYWORDS, "other"}


def test_missing_data_and_unknown_tasks_are_named(source):
    with pytest.raises(opid.OpidError, match="Run `opid data webshop`"):
        opid.load_suite("webshop")
    assert "add catalogue=small" in refusal("data", "webshop", "catalogue=full", "--from", source)
    assert "not title_nouns_1000.json" in refusal("data", "webshop", "--from", source / "title_nouns_1000.json")
    import_from(source)
    for id in ("80", "-1", "shirt"):
        with pytest.raises(opid.OpidError, match="0 to 79"):
            opid.load_suite("webshop").task(id)


@pytest.mark.parametrize("form", ["bom and crlf", "xz", "gz", "zip", "one file", "small chunks", "unstocked"])
def test_files_as_people_keep_them_load_the_same(form, suite, source, monkeypatch):
    expected, products = contents(), source / "items_shuffle_1000.json"
    for file in list(source.iterdir()):
        if form == "bom and crlf":
            file.write_bytes(b"\xef\xbb\xbf\r\n" + file.read_bytes().replace(b"\n", b"\r\n\r\n") + b"\r\n")
        elif form in ("xz", "gz"):
            file.with_suffix(f".json.{form}").write_bytes({"xz": lzma, "gz": gzip}[form].compress(file.read_bytes()))
            file.unlink()
    if form == "small chunks":
        monkeypatch.setattr(listings, "CHUNK", 600)
    elif form == "unstocked":
        stocked = tables()["items_shuffle"]
        extra = [{"asin": "nan"}, {"asin": float("nan")}, {"asin": "B" * 11}, stocked[0] | {"name": "again"}]
        products.write_text(json.dumps(stocked[:3] + extra + stocked[3:]))
    shutil.rmtree(suite.catalogue.folder)
    import_from(
        shutil.make_archive(source, "zip", source) if form == "zip" else products if form == "one file" else source
    )
    assert contents() == expected


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("items_shuffle", '"$1,012.50"', "$1", "line {line}: Expecting value"),
        ("items_shuffle", '"$1,012.50"', "12.5", "product B000000039, pricing: 12.5 should be written like"),
        ("items_shuffle", '"name": "Sturdy boot no1",', "", "product B000000039, name: Field required"),
        ("items_shuffle", "\n]", "", "expected , or ]"),
        ("items_shuffle", "[\n {", "<html>", "line 1: expected ["),
        ("items_ins_v2", '"Find me a boot no1."', "", "line {line} column"),
        ("items_human_ins", '"Find me a boot no1."', "[]", "B000000039[0].instruction"),
    ],
)
def test_a_broken_file_is_named_and_the_last_import_stays(name, old, new, message, suite, source, monkeypatch):
    monkeypatch.setattr(listings, "CHUNK", 600)
    before, file = contents(), source / f"{name}_1000.json"
    text = file.read_text("utf-8")
    file.write_text(text.replace(old, new), "utf-8")
    said = refusal("data", "webshop", "--from", source)
    assert str(file) in said and message.format(line=text[: text.index(old)].count("\n") + 1) in said
    assert contents() == before and [path.name for path in suite.catalogue.folder.parent.iterdir()] == ["small"]


def test_half_a_surrogate_pair_is_replaced(source):
    products = tables()["items_shuffle"]
    (source / "items_shuffle_1000.json").write_text(json.dumps([products[0] | {"name": "Hat \ud83d"}]))
    import_from(source)
    assert contents()[1][0].title == "Hat ?"


def test_missing_nouns_are_never_guessed(source, no_spacy):
    save(source, {"title_nouns": dict(list(tables()["title_nouns"].items())[1:])})
    assert "spacy download en_core_web_sm" in refusal("data", "webshop", "--from", source)


@contextlib.contextmanager
def drive(folder, monkeypatch):
    """Serves `folder` on loopback in place of Google Drive. Yields the ids asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path[1:])

    for name, id in install.DRIVE_IDS.items():
        shutil.copy(folder / f"{name.removesuffix('_1000')}_1000.json", folder / id)
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        monkeypatch.setattr(install, "DRIVE_URL", f"http://127.0.0.1:{server.server_port}/{{}}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield asked
        finally:
            server.shutdown()


def test_without_spacy_nothing_is_downloaded(source, no_spacy, monkeypatch):
    with drive(source, monkeypatch) as asked:
        assert "pip install spacy" in refusal("data", "webshop")
    assert asked == []


@pytest.mark.realmodel
@pytest.mark.parametrize("catalogue", ["small", "full"])
def test_a_download_is_tagged_and_indexed(catalogue, source, monkeypatch):
    pytest.importorskip("en_core_web_sm")
    with drive(source, monkeypatch) as asked:
        main(["data", "webshop", f"catalogue={catalogue}"])
    size = "_1000" * (catalogue == "small")
    assert {*asked} == {
        install.DRIVE_IDS[name] for name in (f"items_shuffle{size}", f"items_ins_v2{size}", "items_human_ins")
    }
    assert "lamp" in opid.load_suite("webshop", catalogue=catalogue).catalogue.product(2).nouns

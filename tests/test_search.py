"""Episodes, scoring and parsing of `search`, and the small data set that its other tests share."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import opid
from opid.cli import main
from opid_envs.search.scoring import exact_match, f1, normalize

from .helpers import metrics, real_suite, train, vector_file

PASSAGES = [
    {"id": "a", "contents": '"Wilhelm Röntgen"\nRöntgen discovered X-rays and won the first Nobel Prize in Physics.'},
    {"id": "b", "contents": '"Lisbon"\nLisbon is the capital of Portugal. '},
    {"id": "c", "contents": '"Porto"\nPorto is a city in the north of Portugal, known for its wine and its bridges.'},
]
QUESTIONS = [
    {"id": "0", "question": "Who discovered X-rays?", "golden_answers": ["Wilhelm Röntgen", "Röntgen"]},
    {"id": "1", "question": "What is the capital of Portugal?", "golden_answers": ["Lisbon"]},
    {"id": "2", "question": "When was the first Nobel Prize given?", "golden_answers": ["1901"]},
]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def import_files(folder, files, *options, name="search"):
    for file, content in files.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(content)
    main(["data", name, *options, "--from", str(folder)])


def install_small(tmp_path, monkeypatch):
    monkeypatch.setenv("OPID_DATA", str(tmp_path / "data"))
    files = {"nq_train.jsonl": QUESTIONS, "nq_test.jsonl": QUESTIONS, "corpus.jsonl": PASSAGES}
    import_files(tmp_path / "small", {name: jsonl(rows) for name, rows in files.items()})


@contextlib.contextmanager
def loopback(respond):
    """A server whose `respond(request)` gives (status, body) or (status, body, headers). Yields its address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, *headers = respond(self)
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                for name, value in ({"Content-Length": len(body)} | dict(*headers)).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def small(tmp_path, monkeypatch):
    install_small(tmp_path, monkeypatch)


def first_episode(**options):
    suite = opid.load_suite("search", **options)
    env = suite.open(suite.tasks("test")[0])
    env.reset()
    return env


def recorded(kind):
    return (vector_file("search.json") or pytest.skip("search.json is not in $OPID_VECTORS"))[kind]


@pytest.mark.vectors
def test_scores_match_the_original_scorers():
    for case in recorded("scoring"):
        prediction, answers = case["prediction"], case["golden_answers"]
        assert normalize(prediction) == case["normalized"], case
        assert exact_match(prediction, answers) == case["em"], case
        assert f1(prediction, answers) == pytest.approx(case["f1"], abs=1e-6), case
        # Substring match is no reward, so the package has none. It still checks how gold answers are normalised.
        assert any(normalize(answer) in normalize(prediction) for answer in answers) == case["sub_em"], case


@pytest.mark.vectors
def test_parsing_matches_the_original_parser(small):
    suite = opid.load_suite("search")
    for case in recorded("parsing"):
        assert suite.parse(case["response"], "reasoned") == (case["action"], case["valid"]), case


def test_f1_counts_repeated_words_and_gives_yes_no_partial_credit():
    assert f1("Teen Titans and Teen Titans Go!", ["nothing", "Teen Titans Go!"]) == pytest.approx(2 / 3)
    assert f1("yes it is", ["yes"]) == f1("", ["Lisbon"]) == 0


def test_an_answer_is_paid_once(small):
    env = first_episode(top_k=2)
    assert env.step("<search>capital of Portugal</search>").observation == (
        f'<information>Doc 1: "Lisbon"\nLisbon is the capital of Portugal.\nDoc 2: {PASSAGES[2]["contents"]}\n'
        "</information>"
    )
    step = env.step("<answer>the RÖNTGEN.</answer>")
    assert (step.reward, step.score, step.done, step.success) == (1, 1, True, True)
    assert env.step("<answer>Röntgen</answer>").reward == 0
    env.reset()
    step = env.step("<answer>Conrad Röntgen</answer>")
    assert (step.reward, step.score, step.done, step.success) == (0, pytest.approx(2 / 3), True, False)


def test_the_papers_format_is_escaped_json(small):
    env = first_episode(results="paper")
    assert env.step("<search>X-rays</search>").observation.startswith(
        r'<information>{"result": "Doc 1: \"Wilhelm R\u00f6ntgen\"\nR\u00f6ntgen'
    )
    assert env.step("<search>zebra</search>").observation == (
        '<information>{"result": "No passage matches this query."}</information>'
    )
    assert env.step("").observation == ""


def test_the_fourth_turn_ends_the_episode_without_searching(small):
    env = first_episode()
    steps = [env.step(action) for action in ("", "<search></search>", *["<search>Röntgen</search>"] * 2)]
    assert [step.done for step in steps] == [False, False, False, True]
    assert (steps[-1].observation, steps[-1].reward, steps[-1].success) == ("", 0, False)


def test_dev_questions_leave_the_training_split(small):
    suite = opid.load_suite("search", holdout=1)
    [held_out], rest = suite.tasks("dev"), suite.tasks("train")
    assert len(rest) == 2 and held_out not in rest
    assert suite.task(held_out.id) == held_out


def test_the_bank_covers_the_seven_sets(small):
    bank = json.loads(opid.load_suite("search").bank.read_bytes())
    sets = {"nq", "triviaqa", "popqa", "hotpotqa", "2wikimultihopqa", "musique", "bamboogle"}
    assert set(bank["task_specific_skills"]) == sets


def test_the_bundled_config_trains_and_evaluates(small, tiny_model, tmp_path):
    options = ["method.name=grpo", "steps=1", "env.holdout=1", "rollout.tasks=1", "rollout.max_tokens=4"]
    train("search", f"model.name={tiny_model}", f"out={tmp_path / 'run'}", "prompt.max_tokens=1500", *options)
    assert len(metrics(tmp_path / "run")) == 1
    assert json.loads((tmp_path / "run/eval/test.json").read_bytes())["types"]["nq"]["n"] == 3


@pytest.mark.realdata
def test_real_questions_can_be_searched_and_answered():
    suite = real_suite("search")
    found = 0
    for task in suite.tasks("test")[:200]:
        env, answer = suite.open(task), suite.row(task)["answers"][0]
        found += normalize(answer) in normalize(env.step(f"<search>{task.text}</search>").observation)
        assert env.step(suite.parse(f"<answer>{answer}</answer>", "tagged").text).success
    assert found > 50  # passages in the wrong order would hold next to none

"""`opid skills new-task`, with a scripted model and the real sandbox."""

import contextlib
import json

import pytest

import opid
from opid.cli import main
from opid_envs.terminal.blueprint import Blueprint, Request, render, rule_issues
from opid_envs.terminal.bubblewrap import why_not_bubblewrap
from opid_envs.terminal.folder import TaskFolder

from .endpoint import endpoint
from .helpers import refusal, vector_file
from .test_terminal import EXAMPLES, needs_bubblewrap

GOOD = {
    "task_id": "add-up",
    "instruction_md": "Add up the numbers in in/a and b. Write the sum to /app/sum.\n```\n{{ 12 }}\n```",
    "category": 'a "quoted"\n[name] 😀',
    "output_path": "/app/sum",
    "support_files": [{"relative_path": "in/a", "content": "40"}],
    "data_builder_python": "open('b', 'w').write('2')",
    "oracle_python": "open('/app/sum', 'w').write(str(int(open('in/a').read()) + int(open('b').read())))",
    "verifier": {"test_code": "def test_sum():\n    assert open('/app/sum').read() == '42', 'wrong sum'"},
    "evidence": [{"source_type": "prompt", "quote": "Give gaps  in whole seconds"}],
}
SOUND = {"issues": [{"severity": "warning", "area": "instruction", "message": "terse"}]}
BLOCKED = {"issues": [{"severity": "error", "area": "instruction", "message": "it leaks"}]}
WRONG_ORACLE = GOOD | {"oracle_python": "print('trying'); open('/app/sum', 'w').write('41')"}


@contextlib.contextmanager
def scripted(out, blueprints, critiques=()):
    """Yields the command's arguments, and the requests that the model gets."""
    blueprints, critiques = iter(blueprints), iter(critiques)

    def answer(prompt):
        reply = next(critiques, SOUND) if prompt.startswith("Review") else next(blueprints)
        return f"Here:\n```json\n{json.dumps(reply)}\n```" if isinstance(reply, dict) else reply

    with endpoint(answer) as server:
        arguments = ["skills", "new-task", EXAMPLES / "request.json", "--out", out, f"base_url={server.url}"]
        yield list(map(str, arguments)), server.requests


def last_messages(requests):
    return [one["messages"][-1]["content"] for one in requests if not one["messages"][0]["content"].startswith("Rev")]


@pytest.mark.vectors
@pytest.mark.parametrize("case", vector_file("spark.json")["rule_critique"]["cases"], ids=lambda case: case["name"])
def test_rule_critique(case):
    plan = Blueprint(**GOOD | case | {"verifier": {"test_code": case["test_code"]}})
    assert [issue.area for issue in rule_issues(plan, Request(**case["request"]))] == case["error_areas"]


@needs_bubblewrap
def test_an_accepted_task_can_be_played_and_is_never_overwritten(tmp_path):
    with scripted(tmp_path, [GOOD]) as (arguments, requests):
        main([*arguments, "model=scripted"])
        assert "exists already" in refusal(*arguments, "model=scripted")
    assert [request["temperature"] for request in requests] == [0.2, 0.2]
    assert sorted(path.name for path in tmp_path.iterdir()) == [".replies", "add-up"]
    suite = opid.load_suite("terminal", path=tmp_path)
    assert suite.tasks("train") == [opid.Task("add-up", GOOD["category"], GOOD["instruction_md"])]
    with contextlib.closing(suite.open(suite.task("add-up"))) as env:
        env.reset()
        assert env.step("find /app /tmp -type f | sort").observation == "/app/b\n/app/in/a\n[exit status 0]"
        env.step("printf 42 > sum")
        assert env.step("submit").observation == "✓ test_sum"


@needs_bubblewrap
@pytest.mark.parametrize(
    ("changes", "told"),
    [
        (WRONG_ORACLE, "✗ test_sum - AssertionError: wrong sum\ntrying"),
        ({"data_builder_python": "open('b', 'w').write('2'); open('sum', 'w').write('42')"}, "doing nothing passes"),
        ({"data_builder_python": "1 / 0"}, "ZeroDivisionError"),
        ({"verifier": {"test_code": "'/app/sum'"}}, "the oracle fails"),
        ({"environment": {"pip_packages": ["numpy"]}}, "nothing can be downloaded"),
        ({"support_files": [{"relative_path": name, "content": ""} for name in ("a", "a/b")]}, "error in structure"),
        ({"task_id": "../outside"}, "task_id: String should match"),
        ("Sorry.", "no complete JSON object"),
    ],
)
def test_a_bad_draft_is_sent_back_with_its_cause(changes, told, tmp_path):
    with scripted(tmp_path / "tasks", [GOOD | changes if isinstance(changes, dict) else changes, GOOD]) as (
        args,
        asked,
    ):
        main(args)
    assert told in last_messages(asked)[1]
    assert [path.name for path in tmp_path.iterdir()] == ["tasks"]
    assert (
        json.loads((tmp_path / "tasks/add-up/blueprint.json").read_bytes())["blueprint"]["oracle_python"]
        == GOOD["oracle_python"]
    )


@needs_bubblewrap
def test_blocking_issues_skip_verification_once_and_are_never_accepted(tmp_path):
    with scripted(tmp_path, [WRONG_ORACLE, WRONG_ORACLE, GOOD, GOOD], [BLOCKED] * 4) as (arguments, requests):
        assert "no draft was accepted" in refusal(*arguments)
    repairs = last_messages(requests)[1:]
    assert [("it leaks" in text, "the oracle fails" in text) for text in repairs] == [(1, 0), (1, 1), (1, 0)]
    assert [path.name for path in tmp_path.iterdir()] == [".replies"]


@needs_bubblewrap
@pytest.mark.parametrize(("replies", "message"), [(["{}"] * 3, "no valid blueprint in 3"), ([400], "gave no reply")])
def test_a_model_that_cannot_do_it_is_reported(replies, message, tmp_path):
    with scripted(tmp_path, replies) as (arguments, requests):
        assert message in refusal(*arguments)
    assert len(requests) == len(replies)


def test_no_sandbox_or_a_bad_request_costs_no_reply(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with scripted(tmp_path, []) as (arguments, requests):
        assert "only in a sandbox" in refusal(*arguments)
        assert "Did you mean repairs" in refusal(*arguments, "repair=1")
        arguments[2] = tmp_path / "request.json"
        for text, message in (("Write a task", "not valid JSON"), ('{"promt": "x"}', "prompt: Field required")):
            arguments[2].write_text(text)
            assert message in refusal(*arguments)
    assert not requests


@pytest.mark.parametrize(
    "changes",
    [
        *({"task_id": name} for name in ("", "..", "a/b", "/a", ".replies", "a\n")),
        *({"support_files": [{"relative_path": name, "content": ""}]} for name in ("/a", "../a", "a/../../b", "a\0")),
        {"environment": {"workdir": "/app\nRUN true"}},
        {"environment": {"base_image": "debian\nRUN true"}},
        {"environment": {"apt_packages": ["jq; true"]}},
        {"environment": {"pip_packages": ["--index-url=x"]}},
    ],
)
def test_a_model_cannot_leave_its_folder_or_add_to_the_dockerfile(changes):
    with pytest.raises(ValueError, match="should match pattern"):
        Blueprint.model_validate(GOOD | changes)


def test_a_task_with_packages_is_rendered_for_a_container(tmp_path):
    render(Blueprint(**GOOD, environment={"apt_packages": ["jq"], "pip_packages": ["numpy==2.1.0"]}), tmp_path)
    folder = TaskFolder(tmp_path)
    assert (folder.packages("apt-get"), folder.packages("pip3")) == (["jq"], ["numpy==2.1.0"])
    assert why_not_bubblewrap(folder) and folder.instructions[-1][1].startswith("--network=none python3")

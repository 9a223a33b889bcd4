import runpy
import subprocess
import sys

import pytest

from opid import OpidError
from opid.config_file import BUNDLED, load_config, write_config
from opid.section import value_at

from .helpers import refusal


def written(tmp_path, text, name="mine.yaml"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / name


@pytest.mark.parametrize("path", sorted(BUNDLED.rglob("*.yaml")), ids=lambda path: path.stem)
def test_a_bundled_config_resolves_and_survives_being_saved(path, tmp_path):
    config = load_config(path, ["env.name=household"] if path.stem == "nano" else [])
    write_config(config, tmp_path / "saved.yaml")
    assert load_config(tmp_path / "saved.yaml").model_dump() == config.model_dump()


def test_files_extend_each_other_and_overrides_win(tmp_path):
    written(tmp_path, "extends: demo\nrollout: {tasks: 3}\nseed: 4\n", "demo.yaml")
    config = load_config(
        written(tmp_path, "extends: demo.yaml\nmethod.step_weight: 0\n"), ["seed=5", "eval.splits=a,b"]
    )
    assert (config.rollout.tasks, config.seed, config.eval.splits) == (3, 5, ["a", "b"])
    assert config.rollout.group == load_config("demo").rollout.group
    assert (config.method.step_weight, config.method.gap_clip) == (0, 5)


def test_another_method_leaves_the_options_and_the_folder_of_the_first_behind():
    config = load_config("demo", ["method.name=grpo"])
    assert "gap_clip" not in config.method.model_dump()
    assert config.out != load_config("demo").out != load_config("demo", ["seed=1"]).out
    assert load_config("demo", ["method.name=opid"]) == load_config("demo")


RULES = """
extends: demo
optim.lr: 1
when:
  method.name=sdar, rlsd: {optim.lr: 2, method.skills: {name: bank, top_k: 7}}
  method.name=sdar env.name=alfworld: {optim.lr: 3}
"""


@pytest.mark.parametrize(
    ("overrides", "lr"),
    [
        ([], 1),
        (["method.name=rlsd"], 2),
        (["method.name=rlsd", "env.name=alfworld"], 2),
        (["method.name=sdar", "env.name=alfworld"], 3),
        (["method.name=sdar", "optim.lr=4"], 4),
    ],
)
def test_a_rule_follows_the_final_names_and_yields_to_overrides(tmp_path, overrides, lr):
    assert load_config(written(tmp_path, RULES), overrides).optim.lr == lr


def test_a_rule_yields_to_a_later_file_and_outlives_its_choice_of_method(tmp_path):
    written(tmp_path, RULES, "rules.yaml")
    child = written(tmp_path, "extends: rules\nmethod: {name: opsd, beta: 1}\noptim.lr: 5\n")
    config = load_config(child, ["method.name=sdar"])
    assert (config.optim.lr, config.method.beta, config.method.skills["top_k"]) == (5, 5, 7)
    assert "top_k" not in load_config(child, ["method.name=sdar", "method.skills.name=rules"]).method.skills


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_type_it(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("HOME", str(tmp_path))
    text = "extends: demo\r\nout: ~/mes essais/été\r\noptim:\r\n  lr: 1e-6\r\nloss:\r\n"
    text += "# kl_weight: 1\r\neval.after: no\r\n"
    config = load_config(written(tmp_path, text.encode(encoding)))
    assert (config.out, config.optim.lr, config.eval.after) == (tmp_path / "mes essais/été", 1e-6, False)
    assert config.loss == load_config("demo").loss


def test_an_override_keeps_its_text():
    assert load_config("demo", ["out=007"]).out.name == "007"
    assert load_config("demo", ["out=a=b: #1"]).out.name == "a=b: #1"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.taks=4", "rollout.taks. Did you mean tasks?"),
        ("stesp=4", "Did you mean steps?"),
        ("rollout.tasks=many", "rollout.tasks: Input should be a valid integer"),
        ("rollout.temperature=0", "rollout.temperature: Input should be greater than 0"),
        ("method.step_wieght=1", "method.step_wieght. Did you mean step_weight?"),
        ("method.skills.max_steps=1", "method.skills.max_steps. Did you mean max_step_skills?"),
        ("method.name=gpro", "Did you mean grpo?"),
        ("env.rooms=huge", "env.rooms: Input should be 'small'"),
        ("env.name=missing.py:World", "missing.py"),
        ("env.name=./world:World", "file.py:Object"),
        ("out=~no-such-user/runs", "write ~/NAME"),
        ("optim.lr=fast", "optim.lr: give a number, or [iteration, value] points"),
        ("optim.lr=nan", "optim.lr"),
        ("method.schedule=[[9, 1], [2, 0]]", "iterations must increase"),
        ("steps", "should be key=value"),
        ("rollout.group=1", "rollout.group must be 2 or more"),
        ("rollout.split=trian", "Did you mean train?"),
        ("eval.splits=tset", "Did you mean test?"),
        ("prompt.template=missing.jinja", "missing.jinja: No such file"),
    ],
)
def test_a_bad_setting_is_named_before_a_model_loads(override, message, tmp_path):
    assert message in refusal("train", "demo", "model.name=/no/such/model", f"out={tmp_path}", override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nsteps: 2\nseed: 3\n", 'line 3: found duplicate key "seed"'),
        ("rollout:\n\ttasks: 2\n", "line 2"),
        ("- a list\n", "should hold"),
        ("extends: nowhere\n", "nowhere is not a file"),
        ("extends: other\n", "extends itself"),
        ("when: [grpo]\n", "`when` should hold"),
        ("when: {seed=1: {steps: 2}}\n", "`when` tests env.name"),
        ("when: {method.name=gpro: {steps: 2}}\n", "Did you mean grpo"),
        ("seed: !!python/object/apply:os.getpid []\n", "could not determine a constructor"),
        ("out: caf\xe9\n".encode("latin-1"), "not UTF-8"),
        ("#" * 2_000_000, "too large"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    written(tmp_path, "extends: mine\n", "other.yaml")
    with pytest.raises(OpidError, match=message):
        load_config(written(tmp_path, text))


def test_a_schedule_is_linear_between_its_points():
    assert [value_at([(10, 1.0), (20, 0.0)], step) for step in (1, 10, 15, 20, 99)] == [1, 1, 0.5, 0, 0]


def test_help_and_a_mistyped_key_need_no_torch():
    code = (
        "import sys, opid.cli\ntry: opid.cli.main(['train', 'demo', 'stesp=1'])\nfinally: print('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


def test_the_reference_page_is_up_to_date():
    script = runpy.run_path("docs/make_reference.py")
    assert script["PAGE"].read_text() == script["page"](), "run python docs/make_reference.py"

"""SPARK's exploration and transfer, with a scripted teacher and writer. No figure here is a result."""

import collections
import gzip
import itertools
import json
import re
import threading

import pytest

from opid import Episode, Section, Step, Suite, Task, Turn
from opid.cli import main
from opid.reading import read_yaml
from opid.section import Names
from opid.skills.bank import load_bank, split_front_matter
from opid.spark.evidence import attempt_of, blocks, key_commands
from opid.spark.runs import Run
from opid.spark.text import MEMO_SECTIONS
from opid.spark.transfer import compare, spearman
from opid.spark.writer import parse_memo, parse_skill

from .endpoint import endpoint
from .helpers import metrics, refusal, train

BODY = "## Workflow\n1. Say sesame.\n\n## Reference Implementation\n```\nsesame\n```\n\n## Common Pitfalls\n- Knocking."
SKILL = f"---\nname: open-doors\ndescription: Opens doors.\n---\n\n{BODY}\n"


def memo(strategy="Knock harder."):
    texts = ("- Knocked.", "knock", "- A knock does not open it.", "It stays shut.", strategy)
    return "\n\n".join(f"### {title}\n{text}" for title, text in zip(MEMO_SECTIONS, texts))


class Doors(Suite):
    """One turn each. The type `even` or `odd` goes by the door's number."""

    class Options(Section):
        ids: Names = ["a"]

    def tasks(self, split):
        ids = self.options.ids if split == "train" else ["new0", "new1", "new2"]
        return [Task(id, ("even", "../odd")[n % 2], f"Open door {n}.") for n, id in enumerate(ids)]

    def open(self, task):
        return self

    def reset(self):
        return Step("A shut door.", ["knock", "wait 10"])

    def step(self, action):
        if action == "break":
            raise RuntimeError("the host broke")
        return Step("It opens." if action == "sesame" else "It stays shut.", done=True, success=action == "sesame")


def attempt_number(prompt):
    return int(found[1]) if (found := re.search(r"This is attempt (\d+)", prompt)) else 1


def passes_at(number):
    return lambda prompt: "sesame" if attempt_number(prompt) >= number else "knock"


class Script:
    """Answers by role, and keeps each role's prompts. A role is a function of the prompt, or a list of replies."""

    def __init__(self, act, reflect=lambda _: memo(), distil=lambda _: SKILL):
        self.roles = {"act": act, "reflect": reflect, "distil": distil, "general": lambda _: SKILL}
        self.prompts = collections.defaultdict(list)

    def __call__(self, prompt):
        marks = {"Rewrite the memo": "reflect", "[1. Task Pattern]": "distil", "Write one SKILL.md": "general"}
        role = next((role for mark, role in marks.items() if mark in prompt), "act")
        self.prompts[role].append(prompt)
        answer = self.roles[role]
        return answer(prompt) if callable(answer) else answer.pop(0)

    def calls(self):
        return {role: len(prompts) for role, prompts in self.prompts.items() if prompts}


@pytest.fixture
def spark(tmp_path):
    """`spark(script, COMMAND..., key=value...)` gives the arguments of a command whose endpoint follows the script."""
    scripts = []
    with endpoint(lambda prompt: scripts[-1](prompt), models=("teacher", "keen", "org/dull")) as server:

        def arguments(script, *overrides, command=("skills", "explore")):
            scripts.append(script)
            settings = ["env.name=tests.test_spark:Doors", "model.name=teacher", f"out={tmp_path / 'run'}"]
            settings += ["prompt.reply=bare", "engine.backoff=0", "method.writer.backoff=0"]
            return [*command, "spark", *settings, f"engine.base_url={server.url}", *overrides]

        arguments.server = server
        yield arguments


def saved(tmp_path, name="attempts.json"):
    (path,) = tmp_path.glob(f"run/tasks/*/{name}")
    return json.loads(path.read_bytes()) if name.endswith(".json") else path.read_text(encoding="utf-8")


def statuses(run):
    return [attempt["status"] for attempt in run["attempts"]]


def test_a_stalled_teacher_is_nudged_then_loses_its_plan_and_a_pass_is_distilled(spark, tmp_path, capsys):
    main(spark(script := Script(passes_at(4)), "method.attempts=4"))
    first, plain, soft, strong = script.prompts["act"]
    assert "Memo" not in first and "(1 failed attempts)" in plain and "(3 failed attempts)" in strong
    assert ["Knock harder." in prompt for prompt in (plain, soft, strong)] == [True, True, False]
    assert ["same assumptions" in prompt for prompt in (plain, soft, strong)] == [False, True, False]
    assert "stalled" in strong and "Next Strategy" not in strong and "your last" in strong and "one more" in soft
    assert not re.search(r"(?i)pdi|proxy|score|\d\.\d", "".join(script.prompts["act"]))
    assert "It stays shut." in script.prompts["reflect"][0] and "Knock harder." in script.prompts["reflect"][1]

    run = saved(tmp_path)
    assert statuses(run) == ["FAIL"] * 3 + ["PASS"] and "Knock harder." in run["exploration_memo"]
    assert [step["level"] for step in run["pdi"]["history"]] == [None, "soft", "strong"]
    assert saved(tmp_path, "SKILL.md") == SKILL
    kinds = [json.loads(line)["type"] for line in saved(tmp_path, "trajectory.jsonl").splitlines()]
    failure = ["execution_result", "reflect_call", "pdi_snapshot"]
    assert kinds == [*failure * 3, "execution_result", "skill_gen_call", "task_summary"]
    assert re.findall(r"(?m)^\[(\d)\. ", script.prompts["distil"][0]) == list("123456")
    assert "fired at 2 of 2 steps" in capsys.readouterr().out
    assert {(one["temperature"], one["max_tokens"]) for one in spark.server.requests} >= {(0.3, 16384), (0.3, 32768)}


@pytest.mark.parametrize(("mode", "levels"), [("observe", [None, "soft", "strong"]), ("off", [None] * 3)])
def test_the_controls_tell_the_teacher_nothing(spark, tmp_path, mode, levels):
    main(spark(script := Script(passes_at(4)), f"method.proxy.mode={mode}"))
    assert [step["level"] for step in saved(tmp_path)["pdi"]["history"]] == levels
    for prompt in script.prompts["act"][1:]:
        assert "Knock harder." in prompt and not re.search("assumptions|stalled", prompt)


def test_a_task_that_never_passes_has_no_skill(spark, tmp_path):
    main(spark(script := Script(passes_at(9)), "method.attempts=3"))
    assert script.calls() == {"act": 3, "reflect": 2} and not list(tmp_path.rglob("SKILL.md"))
    assert "has no skill for any task" in refusal(*spark(script, command=["evaluate"]))


def test_a_malformed_memo_keeps_the_previous_one(spark, tmp_path):
    replies = [memo("Plan one."), "Sorry.", (memo("Plan cut"), "length"), memo(""), "No.", memo("Plan two.")]
    main(spark(script := Script(passes_at(4), reflect=replies)))
    run = saved(tmp_path)
    assert run["memo_history"][0] == run["memo_history"][1] and run["exploration_memo"].endswith("Plan two.")
    assert "Plan one." in script.prompts["act"][2] and "headings once each" in script.prompts["reflect"][2]


def test_a_cut_off_skill_is_never_saved_and_a_rerun_pays_only_for_the_skill(spark, tmp_path):
    replies = [(SKILL, "length"), SKILL[: SKILL.index("sesame\n```")], SKILL[: SKILL.index("- Knocking")]]
    message = refusal(*spark(Script(passes_at(2), distil=replies)))
    assert "a: no skill was saved" in message and not replies and not list(tmp_path.rglob("SKILL.md"))
    main(spark(script := Script([]), "method.writer.skill_tokens=50000"))
    assert script.calls() == {"distil": 1, "general": 1} and saved(tmp_path, "SKILL.md") == SKILL


def test_a_writer_that_is_down_costs_no_attempt_and_no_other_task(spark, tmp_path):
    def act(prompt):
        return "sesame" if "door 1" in prompt else passes_at(2)(prompt)

    assert "a: the writer's endpoint failed" in refusal(*spark(Script(act, reflect=lambda _: 500), "env.ids=a,b"))
    assert (tmp_path / "run/tasks/b/SKILL.md").exists()
    main(spark(script := Script(act), "env.ids=a,b"))
    assert [script.calls()[role] for role in ("act", "reflect", "distil")] == [1, 1, 1]


def test_a_rerun_repeats_nothing_keeps_edits_and_may_add_tasks(spark, tmp_path):
    settings = ["env.ids=a,b,c,d", "method.tasks_per_type=1"]
    main(spark(Script(passes_at(2)), *settings))
    skills = list(tmp_path.rglob("SKILL.md"))
    for path in sorted(skills, reverse=True):
        path.write_text("Edited.")
    main(spark(script := Script([]), *settings))
    assert not script.calls() and len(skills) == 5 and {path.read_text() for path in skills} == {"Edited."}
    assert "method.attempts: was 7, is now 3" in refusal(*spark(script, *settings, "method.attempts=3"))
    main(spark(script := Script(passes_at(2)), *settings, "method.tasks_per_type=2"))
    assert script.calls()["act"] == 4 and len(list(tmp_path.glob("run/tasks/*/SKILL.md"))) == 4


def test_tasks_are_explored_at_the_same_time(spark):
    together = threading.Barrier(3, timeout=20)
    main(spark(Script(lambda _: together.wait() < 3 and "sesame"), "env.ids=a,b,c", "engine.tries=1"))
    assert not together.broken


def test_a_fault_uses_up_an_attempt_and_gets_no_reflection(spark, tmp_path):
    main(spark(script := Script(["knock", "break", "knock"]), "method.attempts=3"))
    assert statuses(saved(tmp_path)) == ["FAIL", "INFRA_ERROR", "FAIL"] and script.calls()["reflect"] == 1
    assert list(map(attempt_number, script.prompts["act"])) == [1, 2, 3]


def test_the_second_fault_ends_the_task(spark, tmp_path):
    assert "a: RuntimeError: the host broke" in refusal(*spark(Script(lambda _: "break")))
    assert statuses(saved(tmp_path)) == ["INFRA_ERROR"] * 2


def test_no_id_type_or_name_writes_outside_its_folder(spark, tmp_path):
    ids = ["../../up", str(tmp_path / "absolute"), "..", "a/b", "a-b", "é" * 300]
    script = Script(passes_at(1), distil=lambda _: SKILL.replace("open-doors", "../../Open Doors"))
    main(spark(script, f"env.ids={','.join(ids)}"))
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert {json.loads(path.read_bytes())["task_name"] for path in tmp_path.glob("run/tasks/*/*.json")} == set(ids)
    assert sorted(tmp_path.rglob("SKILL.md")) == sorted(tmp_path.glob("run/*/*/SKILL.md"))
    assert {path.read_text() for path in tmp_path.rglob("SKILL.md")} == {SKILL}


def test_mistakes_show_before_anything_is_written(spark, tmp_path):
    assert "new0 is not a task to train on" in refusal(*spark(Script([]), "method.task_ids=new0"))
    assert "method.writer.model" in refusal(*spark(Script([]), "method.writer.model=absent"))
    assert "needs a model endpoint" in refusal("skills", "explore", "demo", f"out={tmp_path / 'run'}")
    assert "holds no attempts.json" in refusal(*spark(Script([]), command=["evaluate"]))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("reply", "name", "description"),
    [
        (f"<think>```</think>\n```markdown\n{SKILL}```", "open-doors", "Opens doors."),
        (f"The prompt opened my reasoning.\n</think>\n\n{SKILL}", "open-doors", "Opens doors."),
        (SKILL.replace("\n", "\r\n"), "open-doors", "Opens doors."),
        (BODY, "the-type", "Given: it"),
        (f"---\ntitle: a: b\n---\n{BODY}", "the-type", "Given: it"),
        (f"---\nname: 门\ndescription: [a]\n---\n{BODY}", "the-type", "Given: it"),
        (f"---\nname: {'a' * 63} b\ndescription: |\n  x\n  ---\n  y: z\n---\n{BODY}", "a" * 63, "x --- y: z"),
    ],
)
def test_a_skill_always_gets_a_valid_name_and_description(reply, name, description):
    head, body = split_front_matter(parse_skill(reply, "The_Type", "Given: it"))
    assert read_yaml(head, "") == {"name": name, "description": description} and body == BODY


def test_a_closing_tag_inside_a_skill_is_text():
    skill = SKILL.replace("Say sesame.", "Write </think>, then say sesame.")
    assert parse_skill(skill, "", "") == skill


def test_a_memo_is_read_through_its_wrapping():
    assert parse_memo(f"A draft:\n{memo('Wait.')}\n</think>\n{memo()}", 2) == parse_memo(memo(), 2)
    assert parse_memo(f"```md\n## Memo (9)\n{memo()}\n```", 2) == f"## Exploration Memo (2 failed attempts)\n\n{memo()}"
    with pytest.raises(ValueError, match="once each"):
        parse_memo(f"{memo()}\n{memo()}", 2)


def test_key_commands_are_the_best_twelve_in_order():
    reads, writes = [f"cat {n}" for n in range(6)], [f"cd /app && python3 {n}.py" for n in range(8)]
    expected = [f"[Inspect] {one}" for one in reads[:3]] + [f"[Implement] {one}" for one in writes]
    assert key_commands(["ls", "pip install x", *reads, *writes, "pytest -q"]) == [*expected, "[Verify] pytest -q"]
    assert key_commands(["ls -l", "echo hi", "echo hi > f", "sleep 1"]) == ["[Implement] echo hi > f"]


def test_the_evidence_holds_what_was_verified_and_no_untested_plan():
    def episode(actions, observation, **outcome):
        said = "<think>The header row must be skipped.</think><action>{}</action>"
        turns = [Turn("Seen.", ["wait 10", "wait 2"], text=said.format(action), action=action) for action in actions]
        return Episode(Task("a", "even", "Sum it."), turns=turns, final_observation=observation, **outcome)

    episodes = [
        episode(["cat a", "wc a", "cat a"], "✓ exists\n✗ Sum - got 3", score=0.5),
        episode(["head a"], "✗ sum: got 4"),
        episode(["python3 sum.py"], "✓ exists\n✓ sum", success=True),
    ]
    attempts = [attempt_of(one, number) for number, one in enumerate(episodes)]
    assert [(one.status, one.reward, one.n_tests) for one in attempts] == [
        ("PARTIAL", 0.5, 2),
        ("FAIL", 0, 1),
        ("PASS", 1, 2),
    ]
    assert attempts[0].agent_commands == "cat a\nwc a"
    evidence = blocks(Run(attempts=attempts, exploration_memo=memo("Never rest.")), episodes[-1], Doors(None))
    assert evidence["Execution Chain"] == "The header row must be skipped.\n[Implement] python3 sum.py"
    assert evidence["Verification"] == "Reward 1; 2 of 2 checks passed.\nexists\nsum"
    assert evidence["Lessons"].splitlines() == [
        "Attempt 1 began with `cat a` and failed: Sum - got 3",
        "Attempt 2 began with `head a` and failed: sum: got 4",
        "Failed 2 times: sum",
        "Caution: A knock does not open it.",
    ]
    assert evidence["Environment"].endswith("offer:\nwait N") and evidence["Raw Support Tail"].endswith("✓ sum")
    game = blocks(Run(attempts=attempts), episode(["look", *["go", "next >"] * 6], "Won.", success=True), Doors(None))
    assert game["Execution Chain"].splitlines()[1:] == ["[Action] go", "[Action] next >"] * 6


def test_spearman_shares_ranks_between_ties():
    assert spearman([1, 2, 3, 40], [0, 0, 1, 1]) == pytest.approx(0.8**0.5)  # ranks 1 2 3 4 and 1.5 1.5 3.5 3.5
    assert spearman([1, 2, 3], [9, 5, 0]) == -1 and spearman([1, 2], [0, 0]) is None and spearman([], []) is None


def test_gains_are_paired_so_a_fault_in_one_arm_drops_the_pair():
    def pair(**rewards):
        return {"pdi": None, "group": None} | {arm: {"reward": r, "success": r >= 1} for arm, r in rewards.items()}

    pairs = [pair(baseline=0.5, generated=1), pair(baseline=0, generated=0.25), pair(baseline=1, generated=1)]
    gain = compare([*pairs, pair(generated=1)])["gains"]["generated - baseline"]
    assert gain == {"n": 3, "reward": 0.25, "success": 1 / 3, "failed": 2, "pass_gain": 0.5}


def test_transfer_keeps_students_arms_and_held_out_tasks_apart(spark, tmp_path, capsys):
    """Door 0's skill follows its commands, door 1's copies its plan, and door 2 passes at the first try."""

    def distil(prompt):
        return SKILL.replace("sesame", "knock harder") if "door 1" in prompt else SKILL

    def student(prompt):
        keen = any(one["model"] == "keen" for one in spark.server.requests[-1:])  # students run one after another
        return "sesame" if keen and "sesame" in prompt else "knock"

    def teacher(prompt):
        return passes_at(1 if "door 2" in prompt else 2)(prompt)

    main(spark(Script(teacher, distil=distil), "env.ids=a,b,c"))
    (tmp_path / "SKILL.md").write_text("Try sesame.")
    settings = ["method.transfer.students=keen,org/dull", f"method.transfer.supplied={tmp_path / 'SKILL.md'}"]
    spark(script := Script(student))
    main(["evaluate", str(tmp_path / "run"), *settings])
    assert not re.search("Memo|attempt|open-doors", "".join(script.prompts["act"]))

    cases = json.loads((tmp_path / "run/eval/transfer/summary.json").read_bytes())["cases"]
    same, keen = cases["same_task"], cases["same_task"]["students"]["keen"]
    assert [pair["group"] for pair in same["pairs"]] == ["high PDI", "low PDI", "first try"] * 2
    assert {name.strip(): gain["pass_gain"] for name, gain in keen["gains"].items()} == {
        "generated - baseline": 2 / 3,
        "supplied - baseline": 1,
        "generated - supplied": None,
        "first try": 1,
        "low PDI": 0,
        "high PDI": 1,
    }
    assert keen["gains"]["generated - supplied"]["reward"] == -1 / 3 and keen["spearman"] == 1
    assert same["gains"]["generated - baseline"]["reward"] == 1 / 3
    assert (same["spearman"], same["n_spearman"]) == (pytest.approx(3**-0.5), 4)
    held_out = [(pair["id"], pair["skill"]) for pair in cases["test"]["pairs"][:3]]
    assert held_out == [("new0", "a"), ("new1", "b"), ("new2", "a")]
    assert json.loads((tmp_path / "run/eval/transfer/test.generated.keen.json").read_bytes())["success"] == 2 / 3
    assert "Held out, test: the 3 of 3 tasks" in capsys.readouterr().out


def test_a_library_that_was_edited_loses_nothing_to_more_exploration(spark, tmp_path):
    settings, library = ["env.ids=a,b,c", "method.task_ids=a"], tmp_path / "run/library"
    main(spark(Script(passes_at(1)), *settings))
    for path in library.glob("*/SKILL.md"):
        path.write_text("My own words.")
    main(spark(Script(passes_at(1)), *settings, "method.task_ids=a,c"))
    assert [path.read_text() for path in library.glob("*/earlier/*")] == ["My own words."] * 2
    bank = load_bank(library)
    assert [skill.text for skill in (*bank.general, *bank.specific["even"])] == [BODY] * 2


@pytest.mark.parametrize("method", ["agentopsd", "skill05"])
def test_the_library_is_a_bank_for_the_methods_that_train(spark, toy, tmp_path, method):
    explored, rolls = tmp_path / "explored", itertools.count()
    settings = ["env.name=tests.toy:Toy", f"out={explored}", "method.tasks_per_type=null", "prompt.layout=paper"]
    main(spark(Script(lambda _: str(next(rolls))), *settings, "method.attempts=20"))
    bank = load_bank(explored)
    assert sorted(bank.specific) == ["even", "odd"] and [skill.text for skill in bank.general] == [BODY]
    train(*toy, f"method.name={method}", f"method.skills.path={explored}", "steps=1", "rollout.max_turns=2")
    saved_episodes = (tmp_path / "run/episodes/000001.jsonl.gz").read_bytes()
    assert metrics(tmp_path / "run")[0]["grad_norm"] > 0 and b"Say sesame" in gzip.decompress(saved_episodes)

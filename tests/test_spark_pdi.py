"""PDI and its proxy: the reference cases, the authors' recorded runs, and `opid skills score`."""

import json
import subprocess
import sys

import pytest

from opid.cli import main
from opid.data import data_root
from opid.skills.bank import load_bank
from opid.skills.grounding import psi
from opid.spark import text
from opid.spark.options import ProxyOptions
from opid.spark.proxy import proxy_history
from opid.spark.runs import Attempt, Run, features

from .helpers import refusal, vector_file

VECTORS = vector_file("spark.json")
NUMBERS = ("proxy_exec", "proxy_plan", "proxy_oss", "raw_pdi", "weight", "weighted_pdi")


def cases(name):
    def marked(test):
        return pytest.mark.vectors(pytest.mark.parametrize("case", VECTORS.get(name, {}).get("cases", []))(test))

    return marked


def near(expected):
    return pytest.approx(expected, abs=VECTORS["abs_tolerance"])


def assert_steps(history, expected, tolerance):
    assert [step["level"] for step in history] == [step["level"] for step in expected]
    for ours, theirs in zip(history, expected):
        assert [ours[name] for name in NUMBERS] == pytest.approx([theirs[name] for name in NUMBERS], abs=tolerance)


def history_of(steps, **options):
    attempts = [Attempt(status="FAIL", agent_commands=s["commands"], test_summary=s["test_summary"]) for s in steps]
    return proxy_history([step["memo"] for step in steps], attempts, ProxyOptions(**options))


def write_run(folder, memos, failed_attempt_test_summaries, passing_commands, skill):
    attempts = [{"status": "FAIL", "test_summary": summary} for summary in failed_attempt_test_summaries]
    attempts.append({"status": "PASS", "agent_commands": passing_commands})
    run = {"memo_history": memos[:-1], "exploration_memo": "".join(memos[-1:]), "attempts": attempts}
    folder.mkdir()
    (folder / "attempts.json").write_text(json.dumps(run))
    (folder / "SKILL.md").write_text(skill, encoding="utf-8")


def scored(folder, capsys):
    main(["skills", "score", str(folder), "--json"])
    return {row["task"]: row for row in json.loads(capsys.readouterr().out)}


@cases("text_measures")
def test_text_measures(case):
    a, b = case["a"], case["b"]
    assert text.tokens(a) == case["tokens_a"]
    expected = [case["jaccard"], case["coverage_source_a_target_b"], case["psi"]]
    assert [text.jaccard(a, b), text.coverage(a, b), psi(a, b)] == near(expected)


@cases("memo_sections")
def test_memo_sections(case):
    assert text.section(case["memo"], text.FACTS) == case["verified_facts"]
    assert text.section(case["memo"], text.STRATEGY) == case["next_strategy"]
    assert text.without_strategy(case["memo"]) == case["shown_on_strong"]


@cases("failed_checks")
def test_failed_checks(case):
    assert sorted(text.checks(case["test_summary"], text.FAILED)) == case["failed_sorted"]
    assert text.signature(case["test_summary"], case["status"]) == case["signature"]


@cases("online_proxy")
@pytest.mark.parametrize("method", ["token_overlap", "js_divergence"])
def test_online_proxy(case, method):
    options = {"mode": "intervene" if case["enabled"] else "off", "warmup": case["warmup"], "measure": method}
    history = history_of(case["steps"], threshold=case["threshold"], **options)
    assert_steps(history, case[method], VECTORS["abs_tolerance"])


@cases("offline_pdi")
def test_offline_pdi(case, tmp_path, capsys):
    for place, run in enumerate(case["runs"]):
        write_run(tmp_path / str(place), **run)
    rows = [row for _, row in sorted(scored(tmp_path, capsys).items(), key=lambda item: int(item[0]))]
    for name in ("phi_exec", "phi_plan", "phi_oss"):
        assert [row[name] for row in rows] == near(case[name])
    assert text.combined_z([(row["phi_exec"], row["phi_plan"], row["phi_oss"]) for row in rows]) == near(case["pdi"])
    assert [row["pdi"] for row in rows] == (near(case["pdi"]) if len(rows) > 1 else [None])  # a lone 0 means nothing


def test_an_empty_section_does_not_swallow_the_next():
    assert text.section("### Verified Facts\n\n### Next Strategy\nGo.", text.FACTS) == ""
    assert text.section("### Verified Facts\r\nIt is so.\r\n### Next Strategy\r\nGo.", text.FACTS) == "It is so."


def test_without_its_first_step_the_proxy_sees_no_change_in_identical_attempts():
    steps = [{"memo": "### Verified Facts\na b\n### Next Strategy\nc d", "commands": "a", "test_summary": "✗ e"}] * 3
    assert [step["level"] for step in history_of(steps)] == [None, "soft", "strong"]
    assert [step["weighted_pdi"] for step in history_of(steps, skip_first=True)] == [0, 0, 0]


@pytest.fixture
def cohort(tmp_path):
    memo = "### Verified Facts\nthe file is sorted\n### Next Strategy\nguess the answer"
    write_run(tmp_path / "grounded", [memo], ["✗ a"], "sort the rows", "sort the rows")
    write_run(tmp_path / "copied", [memo], ["✗ a"], "sort the rows", "guess the answer")
    return tmp_path


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ('{"attempts": [', "not valid JSON"),
        ("[]", "should be an object"),
        ('{"attempts": [{"status": "PASS", "reward": "high"}]}', "attempts[0].reward"),
        ('{"format": 99, "attempts": []}', "format"),
        ('{"attempts": [{"status": "PASS"}], "exploration_memo": null}', "no SKILL.md"),
    ],
)
def test_a_damaged_run_is_named_and_the_others_are_ranked(cohort, capsys, content, reason):
    (cohort / "damaged").mkdir()
    (cohort / "damaged/attempts.json").write_text(content)
    main(["skills", "score", str(cohort)])
    out, warning = capsys.readouterr()
    _, first, second, last = out.splitlines()
    assert ("damaged cannot be read" in warning) == (reason != "no SKILL.md")
    assert first.split()[:2] == ["1", "+2.000"] and first.endswith("grounded") and second.endswith("copied")
    assert "damaged: no PDI" in last and reason in last


def test_a_folder_with_nothing_to_score_is_refused(tmp_path):
    assert "holds no attempts.json" in refusal("skills", "score", tmp_path / "missing")
    (tmp_path / "attempts.json").write_text("{")
    assert "not valid JSON" in refusal("skills", "score", tmp_path)


def test_scoring_does_not_import_torch(cohort):
    code = "import sys, opid.cli, opid.spark; opid.cli.main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "skills", "score", cohort], check=True, capture_output=True)


@pytest.fixture
def recorded():
    if not (folder := data_root() / "spark").is_dir():
        pytest.skip(f"the runs recorded by SPARK's authors are not in {folder}")
    return folder


@pytest.mark.realdata
def test_every_recorded_proxy_step_recomputes(recorded):
    steps = 0
    for path in recorded.glob("*/attempts.json"):
        run = Run.model_validate_json(path.read_bytes())
        options = ProxyOptions(warmup=run.pdi.warmup, threshold=run.pdi.threshold)
        assert_steps(proxy_history(run.memos, run.failures, options), run.pdi.history, 5.1e-5)  # four decimals are kept
        steps += len(run.pdi.history)
    assert steps >= 32


@pytest.mark.realdata
def test_the_recorded_runs_are_ranked_and_are_a_bank(recorded, capsys):
    rows = scored(recorded, capsys)
    pdis = [row["pdi"] for row in rows.values() if row["pdi"] is not None]
    assert len(pdis) == len(rows) - 2 and pdis == sorted(pdis, reverse=True) and sum(pdis) == near(0)
    assert "first try" in rows["hvac-control"]["reason"]
    assert "none of its 10 attempts passed" in rows["mario-coin-counting"]["reason"]
    run = json.loads((recorded / "r2r-mpc-control/attempts.json").read_bytes())
    *failed, passed = run["attempts"]
    memos, skill = [*run["memo_history"], run["exploration_memo"]], (recorded / "r2r-mpc-control/SKILL.md").read_bytes()
    expected = features(memos, [one["test_summary"] for one in failed], passed["agent_commands"], skill.decode())
    assert expected._asdict().items() <= rows["r2r-mpc-control"].items()
    assert set(load_bank(recorded).specific) == set(rows) - {"mario-coin-counting"}

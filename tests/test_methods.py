"""Every method through the command line, on the toy environment."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from opid import Skills
from opid.batch import Batch
from opid.cli import main
from opid.config_file import load_config
from opid.episodes import episodes_path, load_groups
from opid.methods.ppo import Critic
from opid.methods.skill05 import topk_jsd
from opid.records import Row, as_tokens

from .helpers import RL_METHODS, iterate, metrics, refusal, train, trainer, undocumented, weights
from .recorded import Recorded, method_for
from .tiny import tiny_scorer

BANK = "method.skills.path=tests/toy_bank.json"
RULE = "examples/credit_rule.py:Blame"
OFF = {"agentopsd": "mix", "rlsd": "mix", "sdar": "weight", "skill_sd": "weight", "grpo_opsd": "weight"}
OFF |= {"gigpo": "step_weight", RULE: "strength"}
SKILL05 = ["method.name=skill05", BANK, "rollout.tasks=5", "rollout.group=3", "rollout.max_turns=2"]


def method(name):
    return [f"method.name={name}", *([] if name in ("ppo", "gigpo", "rloo") else [BANK])]


def saved(run, step=1):
    return load_groups(episodes_path(run, step))


@pytest.fixture(scope="module")
def grpo(tiny_model, tmp_path_factory):
    """The folder of one GRPO iteration."""
    run = tmp_path_factory.mktemp("grpo") / "run"
    train("tests/toy.yaml", f"model.name={tiny_model}", f"out={run}", "method.name=grpo", "steps=1")
    train(run, f"replay={run}", f"out={run}-replayed")  # which does not reuse the sampler's numbers
    return run


@pytest.mark.parametrize("name", sorted(RL_METHODS - {"opid", "grpo"}))
def test_a_resume_is_exact(toy, tmp_path, name):
    settings = SKILL05 if name == "skill05" else [*method(name), "rollout.max_turns=2"]
    train(*toy, *settings, f"out={tmp_path / 'whole'}")
    train(*toy, *settings, "steps=1")
    halfway = weights(tmp_path / "run").clone()
    train(*toy, *settings)
    assert weights(tmp_path / "run").equal(weights(tmp_path / "whole"))
    assert not weights(tmp_path / "run").equal(halfway)
    assert metrics(tmp_path / "run") == metrics(tmp_path / "whole")
    assert not undocumented(tmp_path / "run")


@pytest.mark.parametrize("name", OFF)
def test_at_zero_weight_a_hybrid_is_grpo_and_scores_no_teacher(toy, tmp_path, grpo, name, monkeypatch):
    settings = [*method(name), "steps=1", f"replay={grpo}"]
    train(*toy, *settings, f"out={tmp_path / 'on'}")
    plain = weights(grpo.with_name("run-replayed"))
    assert not weights(tmp_path / "on").equal(plain)
    monkeypatch.setattr("opid.skills.bank_source.BankSource.view", lambda *_: pytest.fail("a teacher prompt was made"))
    train(*toy, *settings, f"method.{OFF[name]}=0")
    assert weights(tmp_path / "run").equal(plain)


@pytest.mark.parametrize("name", ["opid", "agentopsd", "rlsd", "sdar", "skill_sd", "opsd", "grpo_opsd"])
def test_any_source_feeds_any_rule(toy, grpo, name):
    for source, expected in (
        (["method.skills.name=rules"], {Skills(episode="Keep rolling."), Skills(step="Roll well.")}),
        (["method.skills.name=bank", BANK], {Skills(f"Roll {way}.\n\nKeep rolling.") for way in ("low", "high")}),
    ):
        run, views = trainer(*toy, f"method.name={name}", *source, f"replay={grpo}", "loss.kl_weight=0"), set()
        prompt = run.agent.prompter.prompt
        run.agent.prompter.prompt = lambda e, i, skills=None, p=prompt, seen=views: seen.add(skills) or p(e, i, skills)
        assert iterate(run)["skill/mean_gap"] != 0
        assert {None} < views <= {None, *expected}


def test_opid_sits_on_any_outcome_advantage(toy, tmp_path, grpo):
    def advantages(out, *settings):
        train(*toy, *settings, "steps=1", f"replay={grpo}", f"out={tmp_path / out}")
        turns = [turn for group in saved(tmp_path / out) for episode in group.episodes for turn in episode.turns]
        return torch.tensor([turn.notes["advantage"] for turn in turns])

    skill_term = advantages("opid") - advantages("grpo", "method.name=grpo")
    both = advantages("both", "method.base={name: gigpo, gamma: 0.5}")
    gigpo = advantages("gigpo", "method.name=gigpo", "method.gamma=0.5")
    assert skill_term.abs().max() > 0.01 and (both - advantages("opid")).abs().max() > 0.01
    torch.testing.assert_close(both, gigpo + skill_term, atol=3e-4, rtol=0)


@pytest.mark.parametrize("path", sorted(Path("configs/combinations").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_bundled_combinations_train(path, tiny_model, tmp_path):
    small = ["steps=1", "rollout.tasks=1", "rollout.max_turns=2", "env.rooms=small", "eval.limit=1", "eval.every=0"]
    train(f"combinations/{path.stem}", f"model.name={tiny_model}", f"out={tmp_path}", *small, "eval.before=false")
    assert "skill/turns" in metrics(tmp_path)[0]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["method.base=sdar"], "more than `outcome_advantage`"),
        (["method.base={name: gigpo, gama: 1}"], "method.base.gama. Did you mean gamma?"),
        (["method.name=rlsd", "method.mix=[[0, 2], [9, 0]]"], "between 0 and 1"),
        (["method.name=agentopsd", "method.prior=2"], "method.prior"),
        (["method.name=sdar"], "no skill bank of its own"),
        (["method.name=skill05", "method.skills=rules"], "before an episode starts"),
        (["method.name=gigpo", "rollout.group=1"], "rollout.group must be 2"),
    ],
)
def test_bad_settings_are_refused_before_a_model_loads(toy, settings, cause):
    assert cause in refusal("train", *toy, "model.name=absent", *settings)


def test_the_example_is_short_and_is_the_one_in_the_manual():
    text = Path(RULE.partition(":")[0]).read_text()
    assert len(text.splitlines()) < 40
    assert text[text.index("from pydantic") :] in Path("docs/adding-a-method.md").read_text()


def episode(group, reward, *gaps):
    turns = [{"reward": 0, "old_logp": [-40], "teacher_logp": [gap - 40]} for gap in gaps]
    return {"group": group, "success": reward > 0, "turns": [*turns[:-1], turns[-1] | {"reward": reward}]}


def test_true_rloo_leaves_out_the_whole_episode():
    recorded = Recorded({"input": [episode("g", 9, 0, 0, 0), episode("g", 3, 0), episode("g", 0, 0, 0)]})
    advantage = method_for("rloo", method__leave_out="episode").outcome_advantage(recorded.batch)
    assert advantage.tolist() == pytest.approx([7.5] * 3 + [-1.5] + [-6] * 2)


def test_agentopsd_logs_saturation_and_scores_only_episodes_with_an_advantage():
    recorded = Recorded({"input": [episode("a", 1, -1, -30), episode("a", 0, 0, 30), *[episode("b", 1, 5)] * 2]})
    recorded.advantage_of(method_for("agentopsd"))
    assert [turn.notes["belief"] for turn in recorded.batch.turns] == pytest.approx(
        [0.2689414, 1e-6, 0.5, 1 - 1e-6, None, None]
    )
    assert recorded.it.metrics["belief/saturated"] == 0.5


def test_the_critic_gives_the_same_values_on_trees_and_rows_and_reads_only_the_prefix():
    critic = Critic(tiny_scorer(), seed=1)
    rows = [Row(as_tokens([1, 2, 3]), as_tokens(response)) for response in ([4, 5, 6], [4, 9, 6])]
    values = critic.score(rows).logp
    assert values[:2].equal(values[3:5]) and values[2] != values[5]
    critic.trees = False
    critic.model.set_attn_implementation("sdpa")
    torch.testing.assert_close(critic.score(rows).logp, values)


def test_the_critic_learns_the_returns_and_leaves_the_policy_alone(toy, grpo):
    run = trainer(*toy, "method.name=ppo", "rollout.group=1", f"replay={grpo}", "optim.lr=0", "method.critic_lr=0.01")
    before = [parameter.clone() for parameter in run.agent.policy.parameters()]
    losses = [iterate(run)["critic/loss"] for _ in range(4)]
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.95 * losses[0]
    assert all(map(torch.equal, before, run.agent.policy.parameters()))


@pytest.fixture(scope="module")
def routed(tiny_model, tmp_path_factory):
    """A Skill0.5 run with every tier, and a guided success, in its first iteration."""
    run = tmp_path_factory.mktemp("skill05") / "run"
    train("tests/toy.yaml", f"model.name={tiny_model}", f"out={run}", *SKILL05, "rollout.tasks=16")
    assert {"loss/easy/policy", "loss/medium/policy", "loss/hard/policy", "loss/jsd"} <= set(metrics(run)[0])
    return run


def test_skill05_plays_each_tier_under_its_own_views(routed):
    for group in saved(routed):
        specific = {"even": "Roll low.", "odd": "Roll high."}[group.task.type]
        tier = group.episodes[0].turns[0].notes["tier"]
        views = {name: {e.skills.bank for e in played} for name, played in group.extra.items()}
        assert {e.skills.bank for e in group.episodes} == {specific}
        assert (
            views == {"hard": {"guided": {f"{specific}\n\nKeep rolling."}}, "medium": {}, "easy": {"bare": {""}}}[tier]
        )
        assert not any("advantage" in turn.notes for played in group.extra.values() for e in played for turn in e.turns)
    assert metrics(routed)[0]["sampler/max_gap"] < 1e-4


def test_skill05_replays_its_own_runs_and_refuses_others(toy, tmp_path, routed, grpo):
    train(*toy, *SKILL05, f"replay={routed}")
    torch.testing.assert_close(weights(tmp_path / "run"), weights(routed), atol=1e-4, rtol=0)
    settings = ["method.router=false", "steps=1", f"replay={grpo}", f"out={tmp_path / 'other'}"]
    assert "no bare rollouts" in refusal("train", *toy, *SKILL05, *settings)


def test_the_jsd_compares_the_plain_student_with_the_guided_teacher(toy, routed):
    run = trainer(*toy, *SKILL05, f"replay={routed}", "optim.lr=0", "optim.minibatch=null", "method.top_k=999")
    sides = []
    for plain in (True, False):
        groups = [group for group in saved(routed) if "guided" in group.extra]
        for group in groups:
            skills, group.episodes = group.episodes[0].skills, [e for e in group.extra["guided"] if e.success]
            for one in group.episodes if plain else ():
                one.skills = skills
        scores = run.agent.policy.score(Batch(groups, run.agent.prompter).rows, top_k=999)
        sides.append(scores.ids_logp.gather(1, scores.ids.argsort()))
    assert iterate(run)["loss/jsd"] == pytest.approx(float(topk_jsd(*sides).mean()), rel=1e-3)


def test_a_joint_update_is_one_step_on_the_sum_of_the_sequential_losses(toy, routed):
    settings = [*SKILL05, f"replay={routed}", "optim.lr=0", "optim.minibatch=null"]
    apart, joint = (iterate(trainer(*toy, *settings, f"method.update={how}")) for how in ("sequential", "joint"))
    assert (apart["optimizer_steps"], joint["optimizer_steps"]) == (4, 1)
    assert joint["loss"] == pytest.approx(4 * apart["loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("switch", "views"), [("method.utilization_weight=0", {"guided"}), ("method.router=false", {"bare"})]
)
def test_skill05s_ablations_play_only_what_they_use(toy, tmp_path, switch, views):
    train(*toy, *SKILL05, "rollout.tasks=16", "steps=1", switch)
    assert {view for group in saved(tmp_path / "run") for view in group.extra} == views


def test_skill05_at_zero_weights_is_grpo_with_the_specific_skills(toy, tmp_path):
    train(*toy, *SKILL05, "steps=1", "method.distill_weight=0", "method.utilization_weight=0")
    settings = ["method.name=skill_grpo", "method.skills.max_general=0", f"out={tmp_path / 'grpo'}"]
    train(*toy, *SKILL05, "steps=1", *settings)
    assert weights(tmp_path / "run").equal(weights(tmp_path / "grpo"))
    assert not any(group.extra for group in saved(tmp_path / "run"))


def test_the_untrained_rows_are_evaluated_without_and_with_skills(toy, tmp_path):
    bank = Path("tests/toy_bank.json").read_bytes()
    main(["evaluate", *toy, *method("skill_grpo")])
    main(["evaluate", *toy, "method.name=grpo", f"out={tmp_path / 'plain'}"])
    vanilla, prompted, plain = (
        json.loads((tmp_path / name).read_text())["tasks"]
        for name in ("run/eval/test.json", "run/eval/test.skills.json", "plain/eval/test.json")
    )
    assert vanilla == plain != prompted
    assert Path("tests/toy_bank.json").read_bytes() == bank


def test_skill05_validates_with_specific_skills_alone(toy):
    config = load_config(toy[0], [*toy[1:], *SKILL05])
    skill05 = method_for("skill05")
    validation = next(
        iter(skill05.evaluation_views(config.method.resolve("method")[1], config, skill05.suite).values())
    )
    assert validation(skill05.suite.tasks("test")[1]) == Skills("Roll high.")


def test_a_fork_trains_without_the_folders_that_it_may_delete(toy, tmp_path):
    script = """
import sys
gone = ["spark", "retroformer", "tables", "sweep", "zero", "engines.vllm"]
sys.modules.update(dict.fromkeys(f"opid.{name}" for name in gone))
sys.modules.update(dict.fromkeys(f"opid_envs.{name}" for name in ("webshop", "search", "hotpotqa", "terminal")))
import opid.dry_run, opid.skills.command, opid_envs.household
opid.cli.main(["train", *sys.argv[1:], "steps=1", "eval.after=true"])
"""
    subprocess.run([sys.executable, "-c", script, *toy], check=True)
    assert metrics(tmp_path / "run")[0]["grad_norm"] > 0 and (tmp_path / "run/report.html").exists()

import importlib.util
import json
import shutil
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

from opid.episodes import load_groups, saved_episodes

from ..endpoint import free_port
from ..helpers import RL_METHODS, metrics, weights
from .conftest import ENVIRONMENT, GPUS, RANKS, run, torchrun, two_ranks

pytestmark = [
    pytest.mark.stack,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="deepspeed is not installed"),
]

CASES = {
    "full": ["eval.after=true"],
    "lora": ["lora.rank=2", "model.recompute=true"],
    "untied": ["model.name=UNTIED", "model.recompute=true"],
    # One task and one short turn per step: a rank has no episodes, and then no rows.
    "idle_rank": ["rollout.tasks=1", "rollout.max_turns=1", "rollout.max_tokens=1", "optim.minibatch=1"],
    "bad_gradient": ["method.name=tests.stack.plugins:BadGradient", "steps=3", "optim.minibatch=null"],
}
SHARDED = [(case, stage, "none") for case in CASES for stage in (1, 2, 3)] + [
    ("full", 2, "optimizer"),
    ("full", 3, "all"),
]


def state(run, model="policy", key="exp_avg"):
    return load_file(max((run / "checkpoints").iterdir()) / model / f"{key}.safetensors")


def sampled(folder):
    groups = (group for path in saved_episodes(folder).values() for group in load_groups(path))
    return [int(id) for group in groups for episode in group.episodes for turn in episode.turns for id in turn.response]


def assert_same_run(got, expected, atol=1e-5):
    """Adam hides a gradient's scale from the weights, so its first moment and the logged norm are compared too."""
    tipped = next((one - other for one, other in zip(sampled(got), sampled(expected)) if one != other), 0)
    if tipped:  # rounding may tip a draw to the neighbouring token, and then the same episodes must be trained on
        assert atol and abs(tipped) == 1
        run([sys.executable, "train.py", str(expected), f"replay={got}", f"out={got}-replayed"])
        expected = got.with_name(f"{got.name}-replayed")
    torch.testing.assert_close(weights(got), weights(expected), atol=atol, rtol=0)
    torch.testing.assert_close(state(got), state(expected), atol=1e-5, rtol=0)
    for line, wanted in zip(metrics(got), metrics(expected), strict=True):
        if tipped:  # a replay samples nothing, so only what it trained is comparable
            line, wanted = ({name: each[name] for name in ("loss", "grad_norm")} for each in (line, wanted))
        assert line == pytest.approx(wanted, rel=1e-3, abs=1e-4)


@pytest.fixture(scope="module")
def trained(runs):
    rate = "optim.lr=1e-4"
    runs.train([sys.executable], [(case, rate, *settings) for case, settings in CASES.items()])
    plan = [
        (f"{c}-{stage}-{off}", rate, *CASES[c], f"zero.stage={stage}", f"zero.offload={off}")
        for c, stage, off in SHARDED
    ]
    for stage in (1, 2, 3):
        plan += [(f"resumed-{stage}", rate, f"zero.stage={stage}", f"steps={steps}") for steps in (1, 2)]
    for stage in (2, 3):
        bf16 = ["model.precision=bf16", f"zero.stage={stage}", "optim.lr=1e-6"]
        plan += [(f"bf16-{stage}", *bf16), *((f"bf16-resumed-{stage}", *bf16, f"steps={steps}") for steps in (1, 2))]
    runs.train(torchrun(), [*plan, ("half", rate, "zero.stage=3", "steps=1")])
    return runs


@pytest.mark.parametrize(("case", "stage", "offload"), SHARDED)
def test_ranks_give_the_single_process_update(trained, case, stage, offload):
    assert_same_run(trained[f"{case}-{stage}-{offload}"], trained[case])
    assert [line["skipped_steps"] for line in metrics(trained[case])][1] == (case == "bad_gradient")


def test_evaluation_on_every_rank_gives_the_same_result(trained):
    expected = json.loads((trained["full"] / "eval/test.json").read_text())
    run([*torchrun(), "evaluate.py", str(trained["full-3-none"]), f"out={trained['scored']}"])
    for name in ("full-3-none", "scored"):
        assert json.loads((trained[name] / "eval/test.json").read_text())["tasks"] == expected["tasks"]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_resume_on_as_many_ranks_is_exact(trained, stage):
    assert_same_run(trained[f"resumed-{stage}"], trained[f"full-{stage}-none"], atol=1e-6 if GPUS else 0)


@pytest.mark.parametrize("stage", [2, 3])
def test_bf16_keeps_and_resumes_fp32_master_weights(trained, stage):
    final = weights(trained[f"bf16-{stage}"])
    assert (final != final.bfloat16()).double().mean() > 0.8
    torch.testing.assert_close(weights(trained[f"bf16-resumed-{stage}"]), final, atol=1e-5 if GPUS else 0, rtol=0)


def test_a_sharded_checkpoint_resumes_on_one_rank_with_or_without_deepspeed(trained):
    shutil.copytree(trained["half"], trained["half-zero"])
    trained.train([sys.executable], [("half", "optim.lr=1e-4")])
    trained.train([sys.executable], [("half-zero", "optim.lr=1e-4", "zero.offload=optimizer")])
    assert_same_run(trained["half"], trained["full"])
    assert_same_run(trained["half-zero"], trained["full"])


@two_ranks
def test_two_launchers_train_as_two_nodes(trained):
    port, arguments = str(free_port()), trained.arguments("nodes", "optim.lr=1e-4")
    launchers = [
        [*torchrun(1), "--nnodes", "2", "--node-rank", str(node), "--master-port", port, "train.py", *arguments]
        for node in (0, 1)
    ]
    with subprocess.Popen(launchers[1], env=ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": "1"}) as second:
        run(launchers[0])
    assert second.returncode == 0
    assert_same_run(trained["nodes"], trained["full"])


@two_ranks
def test_accelerate_launch(trained):
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", str(RANKS)]
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", str(free_port())]
    run([*launcher, *address, "train.py", *trained.arguments("accelerated", "optim.lr=1e-4")])
    assert_same_run(trained["accelerated"], trained["full"])


@two_ranks
def test_a_dead_rank_ends_the_job_and_the_same_command_resumes_it(runs):
    settings = ["method.name=tests.stack.plugins:Dies", "save.every=1", "steps=3", "optim.lr=1e-4"]
    command = [*torchrun(), "train.py", *runs.arguments("died", *settings)]
    run(command, succeeds=False, DIE="1")
    assert time.time() - (runs["died"] / "metrics.jsonl").stat().st_mtime < 120
    assert len(metrics(runs["died"])) == 1
    run(command)
    runs.train([sys.executable], [("lived", *settings)])
    assert_same_run(runs["died"], runs["lived"])


METHODS = [(name, rank) for name in sorted(RL_METHODS) for rank in (0, 2)]


@pytest.fixture(scope="module")
def methods_trained(runs):
    bank = {"general_skills": [{"skill_id": "g", "principle": "Roll."}]}
    bank["task_specific_skills"] = {kind: [{"skill_id": kind, "principle": "Roll again."}] for kind in ("even", "odd")}
    runs["bank.json"].write_text(json.dumps(bank))

    def settings(name, rank):
        source = [] if name in ("grpo", "gigpo", "rloo", "ppo", "opid") else [f"method.skills.path={runs['bank.json']}"]
        return [f"method.name={name}", f"lora.rank={rank}", "optim.lr=2e-5", "optim.minibatch=16", *source]

    runs.train([sys.executable], [(f"{name}-{rank}", *settings(name, rank)) for name, rank in METHODS])
    sharded = [(f"{name}-{rank}-3", *settings(name, rank), "zero.stage=3") for name, rank in METHODS]
    runs.train(torchrun(), [(*one, f"steps={steps}") for one in sharded for steps in (1, 2)])
    return runs


@pytest.mark.parametrize(("name", "rank"), METHODS)
def test_every_method_trains_and_resumes_under_zero_3_as_it_does_alone(methods_trained, name, rank):
    assert_same_run(methods_trained[f"{name}-{rank}-3"], methods_trained[f"{name}-{rank}"])

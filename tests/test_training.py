"""Whole runs, through the command line."""

import json
import os
import signal
import subprocess
import sys
import time

import filelock
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from opid.episodes import episodes_path, load_groups

from .helpers import iterate, metrics, refusal, train, trainer, undocumented, weights


@pytest.mark.parametrize("settings", [[], ["prompt.layout=paper", "prompt.history=1", "optim.name=muon"]], ids=str)
def test_four_iterations_equal_two_a_restart_and_two_more(toy, tmp_path, settings):
    """Two tasks a step out of five, so the restart is followed by an epoch boundary."""
    settings = [*settings, "method.schedule=[[0, 1], [5, 0]]", "optim.lr=[[0, 0], [4, 1e-3]]"]
    train(*toy, *settings, "steps=4", f"out={tmp_path / 'whole'}")
    train(*toy, *settings, "steps=2")
    halfway = weights(tmp_path / "run").clone()
    train(*toy, *settings, "steps=4")
    assert weights(tmp_path / "run").equal(weights(tmp_path / "whole"))
    assert not weights(tmp_path / "run").equal(halfway)
    assert metrics(tmp_path / "run") == metrics(tmp_path / "whole")
    assert [line["step"] for line in metrics(tmp_path / "run")] == [1, 2, 3, 4]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=lambda how: how.name)
def test_a_killed_run_resumes_exactly(toy, tmp_path, how):
    settings, log = ["save.every=2", "save.keep=1"], tmp_path / "run/metrics.jsonl"
    command = [sys.executable, "train.py", *toy, *settings, "steps=999"]
    with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") >= 3):
            time.sleep(0.01)
        process.send_signal(how)
    assert process.returncode != 0
    done = log.read_text().count("\n")
    if how == signal.SIGTERM:
        assert [folder.name for folder in (tmp_path / "run/checkpoints").iterdir()] == [f"{done:06d}"]
    train(*toy, *settings, f"steps={done + 1}")
    train(*toy, *settings, f"steps={done + 1}", f"out={tmp_path / 'whole'}")
    assert weights(tmp_path / "run").equal(weights(tmp_path / "whole"))
    assert metrics(tmp_path / "run") == metrics(tmp_path / "whole")


def test_a_run_folder_holds_what_the_manual_says(toy, tmp_path, capsys):
    train(*toy, "eval.every=2", "eval.before=true", "eval.after=true")
    run = tmp_path / "run"
    first, second = metrics(run, timings=True)
    assert {"step", "success", "loss", "time/rollout", "time/teacher", "time/reference", "time/update"} <= set(first)
    assert "validation/success" not in first
    assert second["validation/success"] == json.loads((run / "eval/test.json").read_text())["success"]
    assert first["sampler/max_gap"] < 1e-4 and not undocumented(run)
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx([first["loss"], second["loss"]])
    assert AutoModelForCausalLM.from_pretrained(run / "model").config.model_type == "llama"
    assert AutoTokenizer.from_pretrained(run / "model").chat_template
    turn = load_groups(episodes_path(run, 1))[0].episodes[0].turns[0]
    assert turn.notes["route"] == "step" and len(turn.notes["gap"]) == len(turn.response)
    before, after, where = capsys.readouterr().out.splitlines()[-3:]
    assert "before" in before and "after" in after and str(run) in where


def test_replayed_episodes_give_the_same_weights(toy, tmp_path):
    train(*toy)
    train(*toy, f"replay={tmp_path / 'run'}", f"out={tmp_path / 'again'}", "env.trouble=raises")
    torch.testing.assert_close(weights(tmp_path / "again"), weights(tmp_path / "run"), atol=1e-5, rtol=0)
    assert "iteration 3" in refusal("train", *toy, f"replay={tmp_path / 'run'}", "steps=3", f"out={tmp_path / 'more'}")


def test_opid_at_zero_weight_is_grpo_and_pays_for_nothing(toy, tmp_path):
    train(*toy, "method.schedule=0")
    train(*toy, "method.name=grpo", f"out={tmp_path / 'grpo'}")
    train(*toy, f"out={tmp_path / 'opid'}")
    assert weights(tmp_path / "run").equal(weights(tmp_path / "grpo"))
    assert not weights(tmp_path / "opid").equal(weights(tmp_path / "grpo"))
    assert "analyzer/episodes" not in metrics(tmp_path / "run")[0]


def test_one_pass_is_enough_without_kl_teacher_or_minibatches(toy):
    run = trainer(*toy, "method.schedule=0", "loss.kl_weight=0", "optim.minibatch=null")
    passes = []
    run.agent.policy.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    iterate(run)
    assert passes == [True] and run.reference is None


def test_every_request_is_a_turn_with_a_seed_of_its_own(toy):
    run, seeds = trainer(*toy, "rollout.tasks=7"), []  # more than the split has, so tasks repeat
    generate = run.agent.engine.generate
    run.agent.engine.generate = lambda request: seeds.append(request.seed) or generate(request)
    line = iterate(run)
    assert len(set(seeds)) == len(seeds) == round(line["rollout/turns"] * line["rollout/episodes"])


@pytest.mark.parametrize("trouble", ["raises", "hangs"])
def test_environment_faults_are_counted_and_not_trained_on(toy, tmp_path, trouble):
    settings = [f"env.trouble={trouble}", "rollout.tasks=5", "rollout.env_timeout=2", "steps=1"]
    train(*toy, *settings)
    episodes = [episode for group in load_groups(episodes_path(tmp_path / "run", 1)) for episode in group.episodes]
    sound = [episode for episode in episodes if episode.task.id != "train/0"]
    (line,) = metrics(tmp_path / "run")
    assert line["rollout/faults"] == 4
    assert line["success"] == sum(episode.success for episode in sound) / 16
    assert [episode for episode in episodes if "advantage" in episode.turns[0].notes] == sound


def test_too_many_faults_stop_the_run(toy):
    message = refusal("train", *toy, "env.trouble=raises", "rollout.tasks=5", "rollout.max_faults=2")
    assert "train/0: RuntimeError: the toy broke" in message


def test_an_async_environment_in_threads_gives_the_same_run(toy, tmp_path):
    train(*toy, "rollout.tasks=5", "steps=1")
    for name, batch in (("async", 128), ("paced", 3)):  # as if the environment had answered in another order
        settings = ["env.trouble=async", f"engine.max_batch={batch}", f"out={tmp_path / name}"]
        train(*toy, "rollout.tasks=5", "steps=1", *settings)
    assert weights(tmp_path / "async").equal(weights(tmp_path / "paced"))
    torch.testing.assert_close(weights(tmp_path / "async"), weights(tmp_path / "run"), atol=1e-5, rtol=0)


def test_a_resume_names_the_changed_keys_and_accepts_new_budgets(toy, tmp_path):
    train(*toy)
    message = refusal("train", *toy, "steps=3", "optim.lr=0.5", "method.step_weight=0")
    assert "optim.lr" in message and "method.step_weight" in message and "steps" not in message.split("\n", 1)[1]
    assert "method.base.name: was None, is now gigpo" in refusal("train", *toy, "steps=3", "method.base=gigpo")
    train(tmp_path / "run", "steps=3", "optim.token_budget=50", "engine.max_batch=2")
    assert len(metrics(tmp_path / "run")) == 3


def test_a_folder_in_use_or_of_someone_else_is_refused(toy, tmp_path):
    (tmp_path / "run").mkdir()
    with filelock.FileLock(tmp_path / "run/.lock"):
        assert "another process" in refusal("train", *toy)
    (tmp_path / "run/config.yaml").write_text("mine")
    assert "not a run folder" in refusal("train", *toy)
    assert (tmp_path / "run/config.yaml").read_text() == "mine"


def test_a_run_from_a_later_release_is_refused(toy, tmp_path):
    train(*toy, "steps=1")
    (tmp_path / "run/run.json").write_text('{"format": 99}')
    assert "Upgrade" in refusal("train", *toy)

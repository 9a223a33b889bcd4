"""Retroformer on two ranks under ZeRO gives what it gives on one."""

import importlib.util
import json
import sys

import pytest
import torch

from opid.retroformer.store import read_buffer

from ..helpers import metrics, weights
from ..test_retroformer import CONFIG, STAGES, trained
from .conftest import run, torchrun

pytestmark = [
    pytest.mark.stack,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="deepspeed is not installed"),
]


@pytest.fixture(scope="module")
def finished(runs):
    fixed = [f"model.name={runs.model}", "model.precision=fp32", "zero.persistence_threshold=0", "eval.after=true"]
    fixed += ["method.variants=best_of_n", "method.sft.lr=1e-3", "method.reward.lr=1e-3", "method.ppo.lr=1e-3"]
    for launcher, stages in (([sys.executable], [0]), (torchrun(), [2, 3])):
        commands = [["train", CONFIG, *fixed, f"zero.stage={stage}", f"out={runs[str(stage)]}"] for stage in stages]
        runs["commands.json"].write_text(json.dumps(commands))
        run([*launcher, "tests/stack/worker.py", str(runs["commands.json"])])
    return runs


@pytest.mark.parametrize("zero", ["2", "3"])
def test_every_stage_matches_one_rank(finished, zero):
    got, expected = finished[zero], finished["0"]
    assert read_buffer(got) == read_buffer(expected)
    for stage in STAGES:
        for line, wanted in zip(metrics(got / stage), metrics(expected / stage), strict=True):
            assert line == pytest.approx(wanted, rel=1e-3, abs=1e-4)
        torch.testing.assert_close(trained(got, stage), trained(expected, stage), atol=1e-4, rtol=0)
    assert metrics(got / "ppo")[0]["kl"] == pytest.approx(0, abs=1e-5)
    torch.testing.assert_close(weights(got / "ppo"), weights(expected / "ppo"), atol=1e-4, rtol=0)
    results = [json.loads((one / "eval/test.retries.best_of_n.json").read_text()) for one in (got, expected)]
    assert results[0]["tasks"] == results[1]["tasks"]

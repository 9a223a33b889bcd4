import importlib.util
import json
import sys

import pytest

from ..helpers import metrics
from .conftest import GPUS, run, torchrun

pytestmark = [
    pytest.mark.stack,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vllm is not installed"),
]

ENGINE = ["engine.context=1024", "engine.max_batch=16", "engine.memory_share=0.2", "prompt.max_tokens=900"]
ENGINE += ["engine.arguments={enforce_eager: true, block_size: 32}"]
GAP = 2e-2 if GPUS else 1e-4  # GPU kernels use TF32 for fp32 attention


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="deepspeed is not installed")
@pytest.mark.parametrize("lora", [0, 2])
def test_opid_trains_under_zero_3_with_an_engine_on_each_rank(runs, lora):
    settings = ["engine.name=vllm", *ENGINE, "zero.stage=3", "steps=3", "rollout.temperature=0.7", f"lora.rank={lora}"]
    run([*torchrun(), "train.py", *runs.arguments(f"vllm-{lora}", *settings, "optim.lr=3e-3")])
    lines = metrics(runs[f"vllm-{lora}"])
    assert len(lines) == 3 and all(0 < line["sampler/max_gap"] < GAP for line in lines)
    assert lines[-1]["loss/kl"] > 100 * 1e-4  # the weights moved far enough for a missed push to show

    if not lora:  # `model/` loads in plain vLLM, and says there what it says in plain transformers
        run(
            [sys.executable, "tests/stack/load_plainly.py", str(runs["vllm-0"] / "model")],
            VLLM_ENABLE_V1_MULTIPROCESSING="0",
        )


@pytest.mark.parametrize(
    ("engine", "message"),
    [("NoPush", "does not hold the trainer's weights"), ("NoCacheReset", "prefix cache outlived a weight push")],
)
def test_a_broken_push_stops_the_run(runs, engine, message):
    settings = [f"engine.name=tests.stack.plugins:{engine}", *ENGINE, "engine.sleep=false"]  # sleep also resets
    assert message in run([sys.executable, "train.py", *runs.arguments(engine, *settings)], succeeds=False)
    assert metrics(runs[engine]) == []


def test_greedy_evaluation_agrees_with_the_torch_engine(runs):
    results = []
    for name, engine in (("torch", []), ("vllm", ENGINE)):
        settings = [f"engine.name={name}", *engine, "eval.temperature=0", "env.stop=a,e,i,o,u", "rollout.max_tokens=20"]
        run([sys.executable, "evaluate.py", *runs.arguments(f"greedy-{name}", *settings)])
        results.append(json.loads((runs[f"greedy-{name}"] / "eval/test.json").read_text())["tasks"])
    assert results[0] == results[1]

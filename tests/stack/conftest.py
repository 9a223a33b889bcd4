"""Tests of the real DeepSpeed and vLLM, on CPUs or GPUs. Each starts its own processes."""

import json
import os
import subprocess
import sys

import pytest
import torch

from ..endpoint import free_port
from ..tiny import save_tiny_model

GPUS = torch.cuda.device_count()
RANKS = 1 if GPUS == 1 else 2  # two ranks cannot share a GPU
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
ENVIRONMENT |= {
    "PYTHONPATH": os.pathsep.join([os.getcwd(), os.environ.get("PYTHONPATH", "")]),
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}
if not GPUS:
    ENVIRONMENT |= {"DS_ACCELERATOR": "cpu", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}

two_ranks = pytest.mark.skipif(RANKS < 2, reason="needs two GPUs, or none")


def torchrun(ranks=RANKS, *more):
    address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *address, *more]


def run(command, succeeds=True, timeout=600, **environment):
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=ENVIRONMENT | environment, **settings) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        finally:
            process.terminate()  # and not kill, which would leave a launcher's ranks behind
    assert (process.returncode == 0) == succeeds, output[-8000:]
    return output


class Runs:
    """Toy runs by name, in one folder."""

    def __init__(self, folder, model):
        self.folder, self.model = folder, model

    def __getitem__(self, name):
        return self.folder / name

    def arguments(self, name, *settings):
        settings = [setting.replace("UNTIED", str(self["own-head"])) for setting in settings]
        fixed = [f"model.name={self.model}", "model.precision=fp32", "zero.persistence_threshold=0"]
        return ["tests/toy.yaml", *fixed, "optim.token_budget=300", "rollout.tasks=3", f"out={self[name]}", *settings]

    def train(self, launcher, runs):
        (self.folder / "commands.json").write_text(json.dumps([["train", *self.arguments(*one)] for one in runs]))
        run([*launcher, "tests/stack/worker.py", str(self.folder / "commands.json")])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stack")
    save_tiny_model(folder / "own-head")
    return Runs(folder, save_tiny_model(folder / "tied", tie_word_embeddings=True))

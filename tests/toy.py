"""An environment for tests. Outcomes hang on a checksum of the reply, so even a random model gets varied rewards."""

import asyncio
import math
import time
import zlib
from typing import Literal

from opid import Analysis, Section, Step, Suite, Task
from opid.engines.torch import TorchEngine
from opid.section import Names


class ToyEnv:
    def __init__(self, task, trouble):
        self.task, self.trouble = task, trouble if task.id.endswith("/0") else "none"

    def reset(self):
        return Step(f"Start of {self.task.id}.", ["go", "wait"])

    def step(self, action):
        if self.trouble == "raises":
            raise RuntimeError("the toy broke")
        if self.trouble == "hangs":
            time.sleep(30)
        roll = zlib.crc32(action.encode()) % 5
        step = Step(f"You rolled {roll}.", ["go", "wait"], 10.0 * (roll == 0), float(roll == 0), roll < 2, roll == 0)
        return asyncio.sleep(0.01, step) if self.trouble == "async" else step


class Toy(Suite):
    class Options(Section):
        trouble: Literal["none", "raises", "hangs", "async"] = "none"
        stop: Names = []

    instructions = "Roll."
    max_turns = 4

    def __init__(self, options):
        super().__init__(options)
        self.blocking = options.trouble != "none"
        self.stop = options.stop

    def tasks(self, split):
        return [
            Task(f"{split}/{n}", ("even", "odd")[n % 2], f"win game {n}") for n in range(5 if split == "train" else 7)
        ]

    def open(self, task):
        return ToyEnv(task, self.options.trouble)

    def analyze(self, episode, max_step_skills):
        return Analysis("Keep rolling.", {0: "Roll well."})


class HotEngine(TorchEngine):
    """Reports half of each token's true probability."""

    async def generate(self, request):
        completion = await super().generate(request)
        return completion._replace(logp=[logp - math.log(2) for logp in completion.logp])

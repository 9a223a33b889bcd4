"""The work that every side is given: scripted ALFWorld episodes, replayed through real decoding steps."""

import asyncio
import itertools
import random
from dataclasses import dataclass

import torch

from opid import Episode, Turn
from opid.config_file import resolve_config
from opid.engines.torch import TorchEngine
from opid.rollout import derive_seed
from opid.skills.source import RuleAnalyzer

LAYOUTS = {
    "paper": {"layout": "paper", "history": 5},
    "history": {"layout": "paper", "history": None},
    "compact": {"layout": "compact", "history": None},
}
THOUGHT = "I should look for it there first because the task needs that object and this place is not searched yet"
WORDS = THOUGHT.split()
ANALYZER_SECONDS = 2
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload:
    label: str
    model: str
    tasks: int
    group: int
    turns: int = 30
    reply: str = "reasoned"  # about 80 tokens; `bare` is the command alone
    env: str = "alfworld"
    split: str = "valid_unseen"
    budget: int = 8192  # tokens in one of our micro-batches
    row_budget: int = 8192  # and in one of the reference recipe's
    trl_batch: int = 1  # transcripts in one of TRL's
    compile: bool = False  # our `model.compile`
    rounds: int = 1
    onednn: bool = True  # in our training passes. The engine, which the recipe shares, always has it.

    def config(self, layout, out, *overrides):
        """The papers' settings. Only the skill and KL weights are larger, so that an error in either would show."""
        values = {
            "out": out,
            "model": {"name": self.model, "compile": self.compile},
            "env": {"name": self.env},
            "method": {"name": "opid", "skills": {"name": "rules"}, "episode_weight": 0.1, "step_weight": 0.1},
            "engine": {"name": f"{__name__}:Replay"},
            "prompt": {**LAYOUTS[layout], "reply": self.reply, "max_tokens": 3500 if self.model == "nano" else 7500},
            "rollout": {"tasks": self.tasks, "group": self.group, "max_turns": self.turns},
            "loss": {"kl_weight": 0.1},
            "optim": {"lr": [[0, 0], [1, 1e-6]], "token_budget": self.budget},
            "eval": {"every": 0},
        }
        return resolve_config(values, overrides, "speed")

    def episodes(self, suite, chat):
        """Groups in which some win and some lose, so that no side can skip any."""
        games, groups = suite.tasks(self.split), []
        for task in itertools.cycle(random.Random(0).sample(games, len(games))):
            group = [self._scripted(suite, chat, task, (len(groups), member)) for member in range(self.group)]
            if len({episode.success for episode in group}) > 1:
                groups.append(group)
            if len(groups) == self.tasks:
                return groups

    def _scripted(self, suite, chat, task, label):
        rng, env, episode = random.Random(f"{task.id}{label}"), suite.open(task), Episode(task)
        step, player = env.reset(), suite.demonstrator(task, env, rng, 0.0)
        while not step.done and len(episode.turns) < self.turns:
            turn = Turn(*suite.show(step))
            good = player.act(turn.observation, turn.commands).lessons[player.skills]
            turn.action = rng.choice(turn.commands) if rng.random() < 0.35 else good
            thought = " ".join(rng.choices(WORDS, k=rng.randint(30, 96)))
            text = turn.action if self.reply == "bare" else f"<think>{thought}</think><action>{turn.action}</action>"
            turn.response = chat.reply(text)
            episode.turns.append(turn)
            step = env.step(turn.action)
            turn.reward, episode.success = step.reward, step.success
        return episode


def replies_by_seed(groups):
    """Each turn's reply, under the seed that iteration 1 of a run with seed 0 asks for it with."""
    return {
        derive_seed(derive_seed(0, 1, episode.task.id, place, member), number): turn.response.tolist()
        for place, group in enumerate(groups)
        for member, episode in enumerate(group)
        for number, turn in enumerate(episode.turns, 1)
    }


class Replay(TorchEngine):
    """Does all the work of sampling, and then takes the scripted token."""

    replies = {}

    def _choose(self, logp, temperature, draw):
        sampled = super()._choose(logp, temperature, draw)
        warm_up = [1, self.chat.end_id]
        scripted = [self.replies.get(job.request.seed, warm_up)[len(job.tokens)] for job in self.running]
        return torch.tensor(scripted)[:, None].to(sampled)


class SlowAnalyzer(RuleAnalyzer):
    async def analyze(self, it, episode):
        await asyncio.sleep(ANALYZER_SECONDS)
        return await super().analyze(it, episode)

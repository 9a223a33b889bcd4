"""A reflector, at any stage of its training, and the reward model that judges it."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from opid.agent import check_four_bit
from opid.chat import Chat
from opid.config import Config
from opid.config_file import is_run, saved_config
from opid.engines import Request
from opid.engines.torch import TorchEngine
from opid.errors import OpidError
from opid.methods.ppo import Critic
from opid.models import load_policy
from opid.records import Row, as_tokens
from opid.retroformer.options import options_of, reflector_config
from opid.retroformer.store import StageFolder
from opid.retroformer.wording import Attempt, Wording, ask
from opid.rollout import derive_seed
from opid.scorer import Scorer
from opid.tree import pack
from opid.weights import add_lora


def load_model(config: Config, stage: str | None, training: bool, judge: bool = False) -> tuple[Scorer, Chat]:
    """The base model, or the model as a finished `stage` left it. A `judge` has a scalar head."""
    saved, own = stage and StageFolder(config, stage).weights(), reflector_config(config)
    check_four_bit(own, training)
    scorer, chat = load_policy(own, own.model.name, training)
    if saved and own.lora.rank and not training:
        add_lora(scorer.model, own.lora, config.seed)
    if judge:
        scorer = Critic(scorer, derive_seed(config.seed, "reward"))
        scorer.head.register_parameter("bias", None)  # it cancels in every pair, so Adam would follow rounding errors
    if saved:
        trained, weights = [name for name, one in scorer.named_parameters() if one.requires_grad], load_file(saved)
        if missing := set(trained) - set(weights):
            raise OpidError(f"{saved} lacks {min(missing)}: it is of another model than {own.model.name}.")
        scorer.load_state_dict(weights, strict=False)  # PPO's value head is of no further use
    return scorer, chat


def judged_row(chat: Chat, question: str, reflection: str) -> Row:
    """A critic gives the value before a token, so a dummy token reads the score of all that precedes it."""
    return Row(np.concatenate((ask(chat, question), chat.reply(reflection))), as_tokens([0]))


class Reflector:
    def __init__(self, config: Config, stage: str | None, best_of: int = 1) -> None:
        self.options, self.best_of = options_of(config).reflector, best_of
        self.wording = Wording(self.options, config.prompt)
        self.judge = load_model(config, "reward", training=False, judge=True)[0] if best_of > 1 else None
        policy, self.chat = load_model(config, stage, training=False)
        self.engine = TorchEngine(TorchEngine.Options(), reflector_config(config), policy, self.chat)
        self.engine.wake()

    @classmethod
    def load(cls, run: str | Path, best_of: int = 1) -> "Reflector":
        """The trained reflector of a run folder. With `best_of`, the reward model picks among so many samples."""
        if not is_run(folder := Path(run).expanduser().absolute()):
            raise OpidError(f"{run} is not a run folder.")
        return cls(saved_config(folder).model_copy(update={"out": folder}), "ppo", best_of)

    def reflect(self, attempt: Attempt, earlier: Sequence[str] = (), seed: int = 0) -> str:
        """A reflection on a failed attempt, given the earlier ones on that task. Inside an event loop, use `write`."""
        return asyncio.run(self.write(attempt, earlier, seed))

    async def write(self, attempt: Attempt, earlier: Sequence[str] = (), seed: int = 0) -> str:
        return await self.answer(self.wording.question(attempt, earlier, self.chat), seed)

    async def answer(self, question: str, seed: int) -> str:
        prompt, options = ask(self.chat, question), self.options
        seeds = [derive_seed(seed, draw) for draw in range(self.best_of)]
        requests = [Request(prompt, options.max_tokens, options.temperature, one) for one in seeds]
        samples = await asyncio.gather(*map(self.engine.generate, requests))
        texts = [self.chat.decode(sample.tokens.tolist()).strip() for sample in samples]
        if not (judge := self.judge):
            return texts[0]
        # Not `score`, which all ranks must call together.
        trees = pack([judged_row(self.chat, question, text) for text in texts], judge.budget if judge.trees else 0)
        with torch.no_grad():
            scores = {row: score for tree in trees for row, score in zip(tree.rows, judge(tree).logp.tolist())}
        return texts[max(scores, key=scores.__getitem__)]

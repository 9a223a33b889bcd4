"""A loaded policy with all that it needs to play: what training and evaluation have in common."""

import functools
import importlib.util
from pathlib import Path
from typing import Any

from opid import ranks
from opid.chat import Chat, TextChat
from opid.config import Config
from opid.engines import Engine
from opid.errors import OpidError
from opid.prompts import Prompter, Template
from opid.rollout import Actor
from opid.suite import Suite
from opid.weights import export


def require(package: str, purpose: str) -> None:
    if not importlib.util.find_spec(package):
        raise OpidError(f'{purpose} needs {package}. In the repository, run: pip install ".[gpu]"')


class Agent:
    def __init__(self, config: Config, suite: Suite, model: str, training: bool = False) -> None:
        template = Template(config.prompt.template or config.prompt.layout)
        self.config = config
        self.engine_class, self.engine_options = config.engine.resolve("engine")
        for package in self.engine_class.requires:
            require(package, f"engine.name={config.engine.name}")
        if ranks.count() > 1:
            ranks.join()  # which also makes this rank's GPU the current one
        self.policy: Any = None
        self.chat: Chat = TextChat()
        if self.engine_class.local:
            from opid.models import load_policy  # transformers takes seconds to import, so every check comes first

            self.policy, self.chat = load_policy(config, model, training)
        elif training:
            raise OpidError(f"engine.name={config.engine.name} has no weights to train. Use torch or vllm.")
        self.prompter = Prompter(config.prompt, template, suite, self.chat)

    @functools.cached_property
    def engine(self) -> Engine:
        """Started on first use, after the learner has sharded the policy."""
        return self.engine_class(self.engine_options, self.config, self.policy, self.chat)

    def actor(self, temperature: float) -> Actor:
        return Actor(self.prompter, self.engine, self.config.rollout, temperature)

    def export(self, folder: Path) -> None:
        export(self.policy.model, folder)
        ranks.on_main(lambda: self.chat.tokenizer.save_pretrained(folder))

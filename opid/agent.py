"""A loaded policy with all that it needs to play: what training and evaluation have in common."""

from pathlib import Path

from accelerate import Accelerator

from opid.config import Config
from opid.engines import Engine
from opid.errors import OpidError
from opid.prompts import Prompter, Template
from opid.rollout import Actor
from opid.suite import Suite


class Agent:
    def __init__(self, config: Config, suite: Suite, model: str) -> None:
        template = Template(config.prompt.template or config.prompt.layout)
        self.config, self.accelerator = config, Accelerator()
        if self.accelerator.num_processes > 1:
            raise OpidError("this release runs on one device. Start it without a multi-process launcher.")
        from opid.models import load_policy  # transformers takes seconds to import, so every check comes first

        self.policy, self.chat = load_policy(config, model, self.accelerator.device)
        self.prompter = Prompter(config.prompt, template, suite, self.chat)
        engine, options = config.engine.resolve("engine")
        self.engine: Engine = engine(options, self.policy, self.chat)

    def actor(self, temperature: float) -> Actor:
        return Actor(self.prompter, self.engine, self.config.rollout, temperature)

    def export(self, folder: Path) -> None:
        """Write a plain Hugging Face model."""
        self.policy.model.save_pretrained(folder)
        self.chat.tokenizer.save_pretrained(folder)

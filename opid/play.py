"""`opid play`: a person takes the policy's place, and sees exactly what it would be shown."""

import contextlib

from opid.chat import Chat, TextChat
from opid.config import Config
from opid.engines import Completion, Engine, Request
from opid.prompts import Prompter, Template
from opid.records import Episode, as_tokens
from opid.rollout import Actor
from opid.schedule import split_tasks
from opid.suite import open_suite


class Person(Engine):
    def __init__(self, prompter: Prompter) -> None:
        self.prompter, self.chat = prompter, prompter.chat
        self.shown = as_tokens()

    async def generate(self, request: Request) -> Completion:
        chat, suite, style = self.chat, self.prompter.suite, self.prompter.style
        continues = len(self.shown) and request.prompt[: len(self.shown)].tolist() == self.shown.tolist()
        new = request.prompt[len(self.shown) :] if continues else request.prompt
        print(f"\n--- {'the prompt goes on' if continues else 'prompt'} ---\n{chat.spell(new)}")
        text = input("> ")
        if "<" not in text and not suite.parse(text, style).valid:  # a bare command, to save typing the tags
            text = suite.write_reply(text, style)
        reply = chat.reply(text)
        self.shown = as_tokens([*request.prompt, *reply[:-1]])
        return Completion(reply, [])


async def play(config: Config, task_id: str | None, with_model: bool) -> Episode:
    with contextlib.closing(open_suite(config.env)) as suite:
        task = suite.task(task_id) if task_id else split_tasks(suite, config.rollout.split)[0]
        chat: Chat = TextChat()
        if with_model:
            from opid.models import load_tokenizer

            chat = Chat(load_tokenizer(config.model.name))
        prompter = Prompter(config.prompt, Template(config.prompt.template or config.prompt.layout), suite, chat)
        print(f"Task {task.id}. Type a command or a whole reply; Ctrl-D quits.")
        return await Actor(prompter, Person(prompter), config.rollout, 0).play(task, 0)

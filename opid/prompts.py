"""Builds the prompt of any turn under any view. Rollouts, teachers and saved episodes all come through here."""

from pathlib import Path

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from opid.chat import Chat
from opid.config import PromptConfig
from opid.errors import OpidError
from opid.reading import read_text
from opid.records import Episode, Skills, Tokens
from opid.suite import ReplyStyle, Suite

TEMPLATES = Path(__file__).parent / "templates"


class Template:
    """A Jinja file: a path, or the name of a bundled one. What is filled in is never itself read as a template."""

    def __init__(self, name: str) -> None:
        self.path = Path(name) if Path(name).suffix else TEMPLATES / f"{name}.jinja"
        environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined)
        environment.globals = {"range": range}
        try:
            self.template = environment.from_string(read_text(self.path))
        except jinja2.TemplateSyntaxError as error:
            raise OpidError(f"{self.path}, line {error.lineno}: {error.message}") from None

    def render(self, **slots: object) -> str:
        try:
            return self.template.render(slots).strip()
        except jinja2.TemplateError as error:
            raise OpidError(f"{self.path}: {error}. The slots are {', '.join(slots)}.") from None


class Prompter:
    def __init__(self, config: PromptConfig, template: Template, suite: Suite, chat: Chat) -> None:
        self.config, self.template, self.suite, self.chat = config, template, suite, chat
        self.transcript = config.layout == "compact"
        # A model whose chat template writes the think tags for it must not be marked down for leaving them out.
        self.style: ReplyStyle = "tagged" if config.reply == "reasoned" and chat.opens_reasoning else config.reply

    def fit(self, episode: Episode) -> Tokens:
        """The policy's prompt for the newest turn. Records on the turn what had to go, so that every view agrees."""
        index, turn = len(episode.turns) - 1, episode.turns[-1]
        latest = max(0, index - 1) if self.transcript else index  # a transcript needs the reply before its last message
        if self.config.history is not None:
            turn.first_shown = min(latest, max(0, index - self.config.history))
        if self.transcript and index:
            turn.first_shown = max(turn.first_shown, episode.turns[-2].first_shown)
        while len(prompt := self.prompt(episode, index)) > self._limit(index):
            turn.overflowed = True
            turn.messages.clear()
            if turn.first_shown < latest:
                # A transcript drops half, so that the turns to come extend this prompt and share it.
                turn.first_shown += (latest - turn.first_shown + 1) // 2 if self.transcript else 1
            elif turn.observation:
                turn.observation = turn.observation[: len(turn.observation) * 3 // 4]
            elif turn.commands:
                turn.commands = turn.commands[: len(turn.commands) * 3 // 4]
            else:
                raise OpidError(
                    f"task {episode.task.id} needs {len(prompt)} prompt tokens with no history or observation at "
                    f"all, and has room for {self._limit(index)}. Raise prompt.max_tokens."
                )
        return prompt

    def _limit(self, index: int) -> int:
        # The opening message stays in every later prompt of a transcript, so it must leave room for them.
        return self.config.max_tokens * self.chat.ids_per_token // (2 if self.transcript and index == 0 else 1)

    def prompt(self, episode: Episode, index: int, skills: Skills | None = None) -> Tokens:
        """The prompt of turn `index` with `skills` in its slots; by default, the one that the policy saw."""
        skills = episode.skills if skills is None else skills
        if not self.transcript or index == 0:
            return self.chat.prompt([self._message(episode, index, skills)])
        messages = [self._message(episode, 0, Skills(bank=skills.bank))]
        for earlier in range(episode.turns[index].first_shown, index):
            hindsight = Skills("", skills.episode, skills.step) if earlier + 1 == index else Skills()
            messages += (self._reply(episode, earlier), self._message(episode, earlier + 1, hindsight))
        return self.chat.prompt(messages)

    def _reply(self, episode: Episode, index: int) -> Tokens:
        turn = episode.turns[index]
        if "reply" not in turn.messages:
            turn.messages["reply"] = self.chat.as_history(turn.response)
        return turn.messages["reply"]

    def _message(self, episode: Episode, index: int, skills: Skills) -> Tokens:
        turn = episode.turns[index]
        if skills not in turn.messages:
            turn.messages[skills] = self.chat.encode(self.text(episode, index, skills))
        return turn.messages[skills]

    def text(self, episode: Episode, index: int, skills: Skills) -> str:
        """The user's message at one turn."""
        turn = episode.turns[index]
        shown = () if self.transcript else range(turn.first_shown, index)
        return self.template.render(
            instructions=self.suite.instructions,
            reply_format=self.suite.reply_format(self.style),
            task=episode.task.text,
            turn=index + 1,
            history=[(past + 1, episode.turns[past].observation, episode.turns[past].action) for past in shown],
            observation=turn.observation,
            commands=turn.commands,
            changing_commands=[name for name in turn.commands if not name.startswith(self.suite.standing_commands)],
            has_standing_commands=bool(self.suite.standing_commands),
            bank_skill=skills.bank,
            episode_skill=skills.episode,
            step_skill=skills.step,
        )

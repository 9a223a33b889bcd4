"""Skill-GRPO: GRPO with a bank's skills in the policy's own prompt. One run is evaluated without them and with them.

Untrained, the same two evaluations are the papers' Vanilla and Skill-Prompt rows.
"""

from collections.abc import Callable
from typing import cast

from opid.config import Config
from opid.errors import OpidError
from opid.methods.grpo import GRPO
from opid.methods.teacher import SourceOptions
from opid.records import Skills, Task
from opid.section import Section
from opid.skills.bank_source import BankSource
from opid.suite import Suite


def open_bank(options: SourceOptions, config: Config, suite: Suite) -> BankSource:
    if not issubclass(options.skills.resolve("skills", "method.skills")[0], BankSource):
        raise OpidError(
            f"{config.method.name} needs its skills before an episode starts, so method.skills.name must be bank. "
            "`opid skills build RUN` makes a bank from a run's hindsight."
        )
    return cast(BankSource, options.open_source(config, suite))


class SkillGRPO(GRPO):
    Options: type[Section] = SourceOptions

    def __init__(self, options: SourceOptions, config: Config, suite: Suite) -> None:
        super().__init__(options, config, suite)
        self.source = open_bank(options, config, suite)

    async def check(self) -> None:
        await self.source.check()

    def view(self, task: Task) -> Skills:
        return Skills(bank=self.source.text(task))

    @classmethod
    def evaluation_views(
        cls, options: SourceOptions, config: Config, suite: Suite
    ) -> dict[str, Callable[[Task], Skills]]:
        source = open_bank(options, config, suite)
        return {"": lambda task: Skills(), "skills": lambda task: Skills(bank=source.text(task, evaluating=True))}

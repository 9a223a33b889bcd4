"""The skill-source interface, and the source that asks the environment's own rules."""

from typing import Any

from pydantic import NonNegativeInt

from opid.config import Config
from opid.errors import OpidError
from opid.iteration import Iteration
from opid.records import Analysis, Episode, Skills
from opid.section import Section
from opid.suite import Suite


class SkillSource:
    """Override `analyze`."""

    Options: type[Section] = Section  # declare your own as a nested class

    hindsight = True  # false if the skills are known beforehand: then override `recall`, and `analyze` is never called
    calls_a_model = False  # so that a dry run counts its calls
    last_failure = "no analysis was returned"

    def __init__(self, options: Any, config: Config, suite: Suite) -> None:
        self.options, self.config, self.suite = options, config, suite

    async def check(self) -> None:
        """Before any model is loaded: make sure that outside services answer."""

    async def analyze(self, it: Iteration, episode: Episode) -> Analysis | None:
        """None if it failed: that episode then trains on its outcome alone."""
        raise NotImplementedError

    def recall(self, episode: Episode) -> Analysis | None:
        """The episode's skills, when the teacher needs them."""
        return episode.analysis

    def view(self, episode: Episode, episode_skill: str, step_skill: str) -> Skills | None:
        """The teacher's view: which prompt slots this source's text goes into. None if there is no text."""
        return Skills(episode.skills.bank, episode_skill, step_skill) if episode_skill or step_skill else None

    async def close(self) -> None:
        pass


class HindsightOptions(Section):
    max_step_skills: NonNegativeInt = 5
    """The most critical turns in one episode."""


class RuleAnalyzer(SkillSource):
    Options = HindsightOptions

    def __init__(self, options: HindsightOptions, config: Config, suite: Suite) -> None:
        super().__init__(options, config, suite)
        if not suite.supplies("analyze"):
            raise OpidError(f"{config.env.name} has no rule analyzer. Set method.skills.name to llm or self.")

    async def analyze(self, it: Iteration, episode: Episode) -> Analysis | None:
        return self.suite.analyze(episode, self.options.max_step_skills)

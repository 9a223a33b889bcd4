"""The base of methods that learn from a teacher: the same policy, shown a skill from any source."""

import time
from collections.abc import Sequence
from typing import Any

from pydantic import field_validator

from opid.batch import Pass
from opid.config import Config, Fraction
from opid.errors import OpidError
from opid.iteration import Iteration
from opid.methods.grpo import GRPO
from opid.plugins import Choice
from opid.records import Episode, Group, Task
from opid.section import Section
from opid.skills.source import SkillSource
from opid.suite import Suite

PATIENCE = 3  # iterations in a row with too few analyses


class TeacherOptions(Section):
    skills: Choice = Choice(name="llm")
    """The skill source: its `name`, and its options."""
    min_analyzed: Fraction = 0.5
    """The run stops if fewer analyses than this share succeed three iterations running, or if none does."""

    @field_validator("skills", mode="before")
    @classmethod
    def _default_name(cls, skills: Any) -> Any:
        return {"name": cls.model_fields["skills"].default.name} | skills if isinstance(skills, dict) else skills

    @field_validator("skills")
    @classmethod
    def _resolved(cls, skills: Choice) -> Choice:
        skills.resolve("skills", "method.skills")
        return skills


class TeacherMethod(GRPO):
    Options: type[Section] = TeacherOptions

    def __init__(self, options: TeacherOptions, config: Config, suite: Suite) -> None:
        super().__init__(options, config, suite)
        source, source_options = options.skills.resolve("skills", "method.skills")
        self.source: SkillSource = source(source_options, config, suite)
        self.poor_iterations = 0
        self.last_episode_ended = 0.0

    async def check(self) -> None:
        await self.source.check()

    def wants_skills(self, it: Iteration, episode: Episode) -> bool:
        """False where a skill could not change the update, so that none is paid for."""
        return True

    async def annotate(self, it: Iteration, episode: Episode) -> None:
        self.last_episode_ended = time.perf_counter()
        if episode.analysis is None and self.wants_skills(it, episode):
            episode.analysis = await self.source.analyze(it, episode)
            it.count("analyzer/episodes")
            it.count("analyzer/failed", episode.analysis is None)

    async def rollout(self, it: Iteration, tasks: Sequence[Task]) -> list[Group]:
        groups = await super().rollout(it, tasks)
        it.metrics["analyzer/wait"] = time.perf_counter() - self.last_episode_ended  # what rollouts did not hide
        return groups

    def passes(self, it: Iteration, groups: Sequence[Group]) -> list[Pass]:
        self._stop_if_failing(it)
        return super().passes(it, groups)

    def _stop_if_failing(self, it: Iteration) -> None:
        if not (asked := it.metrics.get("analyzer/episodes", 0)):
            return
        share = it.metrics["analyzer/analyzed"] = 1 - it.metrics["analyzer/failed"] / asked
        self.poor_iterations = self.poor_iterations + 1 if share < self.options.min_analyzed else 0
        hopeless = self.poor_iterations and share == 0 and (asked >= 4 or it.step == self.config.steps)
        if hopeless or self.poor_iterations >= PATIENCE:
            raise OpidError(
                f"only {share:.0%} of {asked:.0f} analyses succeeded in iteration {it.step}, so this run would be "
                f"little more than GRPO. The last failure: {self.source.last_failure}\n"
                "Fix or change the source in method.skills, or lower method.min_analyzed."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"poor_iterations": self.poor_iterations}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.poor_iterations = state["poor_iterations"]

    async def close(self) -> None:
        await self.source.close()

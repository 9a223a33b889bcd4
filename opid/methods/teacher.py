"""The base of methods that learn from a teacher: the same policy, shown a skill from any source."""

import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, field_validator
from torch import Tensor

from opid.batch import Batch, Pass, Scored, Term
from opid.config import Config, Fraction
from opid.errors import OpidError
from opid.iteration import Iteration
from opid.methods.grpo import GRPO, GRPOOptions
from opid.plugins import Choice
from opid.records import Analysis, Episode, Group, Skills, Task
from opid.section import Schedule, Section, value_at
from opid.skills.grounding import grounding
from opid.skills.source import SkillSource
from opid.suite import Suite

PATIENCE = 3  # iterations in a row with too few analyses


Routing = Literal["critical_first", "additive"]


def route(analysis: Analysis | None, turn: int, routing: Routing, episodes_on: bool, steps_on: bool) -> tuple[str, str]:
    """The episode skill and the step skill that a turn gets. Either may be empty."""
    if analysis is None:
        return "", ""
    step_skill = analysis.step_skills.get(turn, "").strip() if steps_on else ""
    wanted = episodes_on and (routing == "additive" or not step_skill)
    return analysis.episode_skill if wanted else "", step_skill


def _at_most_one(mix: Schedule) -> Schedule:
    if (max(level for _, level in mix) if isinstance(mix, list) else mix) > 1:
        raise ValueError("a mix lies between 0 and 1")
    return mix


Mix = Annotated[Schedule, AfterValidator(_at_most_one)]


class SourceOptions(GRPOOptions):
    skills: Choice = Choice(name="bank")
    """The skill source: its `name`, and its options."""
    _source: SkillSource | None = None

    @field_validator("skills", mode="before")
    @classmethod
    def _default_name(cls, skills: Any) -> Any:
        return {"name": cls.model_fields["skills"].default.name} | skills if isinstance(skills, dict) else skills

    @field_validator("skills")
    @classmethod
    def _resolved(cls, skills: Choice) -> Choice:
        skills.resolve("skills", "method.skills")
        return skills

    def open_source(self, config: Config, suite: Suite) -> SkillSource:
        if not (self._source and self._source.config is config and self._source.suite is suite):
            source, options = self.skills.resolve("skills", "method.skills")
            self._source = source(options, config, suite)
        return self._source


class TeacherOptions(SourceOptions):
    min_analyzed: Fraction = 0.5
    """The run stops if fewer analyses than this share succeed three iterations running, or if none does."""


class TeacherMethod(GRPO):
    Options: type[Section] = TeacherOptions

    def __init__(self, options: TeacherOptions, config: Config, suite: Suite) -> None:
        super().__init__(options, config, suite)
        self.source = options.open_source(config, suite)
        self.poor_iterations = 0
        self.last_episode_ended = 0.0

    async def check(self) -> None:
        await self.source.check()

    def wants_skills(self, step: int, episode: Episode) -> bool:
        """False where a skill could not change the update, so that none is paid for."""
        return True

    async def annotate(self, it: Iteration, episode: Episode) -> None:
        self.last_episode_ended = time.perf_counter()
        if not self.wants_skills(it.step, episode):
            return
        if not self.source.hindsight:  # kept apart from `analysis`, which a replay reuses and a bank is built from
            known = self.source.recall(episode)
            episode.turns[0].notes["bank"] = known and known.episode_skill
        elif episode.analysis is None:
            episode.analysis = await self.source.analyze(it, episode)
            it.count("analyzer/episodes")
            it.count("analyzer/failed", episode.analysis is None)

    async def rollout(self, it: Iteration, tasks: Sequence[Task]) -> list[Group]:
        groups = await super().rollout(it, tasks)
        if self.source.hindsight:
            it.metrics["analyzer/wait"] = time.perf_counter() - self.last_episode_ended  # what rollouts did not hide
        return groups

    def passes(self, it: Iteration, groups: Sequence[Group]) -> list[Pass]:
        if self.source.hindsight:
            it.metrics |= grounding([episode for group in groups for episode in group.episodes])
        return super().passes(it, groups)

    def teacher_gap(self, it: Iteration, batch: Batch, turns: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Teacher minus student log-probs [tokens], 0 where there is no skill, and the turns scored [turns].

        `turns` [turns] marks where the gap is needed. A critical turn gets its step skill, any other the episode's.
        """
        needed = [True] * len(batch.places) if turns is None else turns.tolist()
        view = [self._view(it, *place) if wanted else None for place, wanted in zip(batch.places, needed)]
        ((gap, scored),) = it.teacher_gaps(batch, view)
        self.record_gap(it, batch, gap, scored)
        return gap, scored

    def analysis(self, it: Iteration, episode: Episode) -> Analysis | None:
        return self.source.recall(episode) if self.wants_skills(it.step, episode) else None

    def _view(self, it: Iteration, episode: Episode, turn: int) -> Skills | None:
        skills = route(self.analysis(it, episode), turn, "critical_first", episodes_on=True, steps_on=True)
        return self.source.view(episode, *skills) if any(skills) else None

    def record_gap(self, it: Iteration, batch: Batch, gap: Tensor, scored: Tensor) -> None:
        batch.note("gap", gap, per_token=True)
        it.metrics["skill/turns"] = float(scored.double().mean())
        if scored.any():
            it.metrics["skill/mean_gap"] = float(gap[batch.to_tokens(scored)].mean())

    def review(self, it: Iteration) -> None:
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


class Distillation(TeacherMethod):
    """GRPO plus a loss of its own that pulls the policy towards the teacher. Override `distill`."""

    class Options(TeacherOptions):
        weight: Schedule = 0.01
        """Of the distillation loss. Where it is 0, no teacher is scored."""

    def distill(self, logp: Tensor, old_logp: Tensor, teacher_logp: Tensor) -> Tensor:
        """The loss of each token."""
        raise NotImplementedError

    def wants_skills(self, step: int, episode: Episode) -> bool:
        return value_at(self.options.weight, step) > 0

    def terms(self, it: Iteration, batch: Batch) -> list[Term]:
        return [*super().terms(it, batch), self.distill_term(it, batch)]

    def distill_term(self, it: Iteration, batch: Batch) -> Term:
        gap, scored = self.teacher_gap(it, batch)
        teacher_logp = (batch.old_logp + gap).nan_to_num()  # unknown in the turns that the term leaves out

        def loss(now: Scored) -> Tensor:
            return self.distill(now.logp, now.old_logp, now.take(teacher_logp))

        return Term("distill", value_at(self.options.weight, it.step), loss, turns=scored, uses_old_logp=True)

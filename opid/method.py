"""The method interface. A method decides which episodes to play and what loss they give; the loop does the rest."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from opid.batch import Pass
from opid.config import Config
from opid.iteration import Iteration
from opid.records import Episode, Group, Skills, Task
from opid.section import Section
from opid.suite import Suite

if TYPE_CHECKING:
    from opid.learner import Learner


class Method:
    """Override `passes`. Everything else has a default."""

    Options: type[Section] = Section  # declare your own as a nested class

    uses_reference = True  # keep a frozen copy of the initial model, if `loss.kl_weight` is above 0
    trains_a_critic = False

    def __init__(self, options: Any, config: Config, suite: Suite) -> None:
        """Runs before any model is loaded, so this is the place to refuse bad settings."""
        self.options, self.config, self.suite = options, config, suite

    async def check(self) -> None:
        """Also before any model is loaded: make sure that outside services answer."""

    def attach(self, learner: "Learner") -> None:
        """The policy is loaded. Copy it now if you need a second model, and hand that to `learner.add`."""

    def view(self, task: Task) -> Skills:
        """The skills in the policy's own prompt during training."""
        return Skills()

    @classmethod
    def evaluation_views(cls, options: Any, config: Config, suite: Suite) -> dict[str, Callable[[Task], Skills]]:
        """The views to evaluate under; validation takes the first. A view's name joins the result's file name."""
        return {"": lambda task: Skills()}

    async def rollout(self, it: Iteration, tasks: Sequence[Task]) -> list[Group]:
        async def group(place: int) -> Group:
            return Group(tasks[place], await self.play_group(it, tasks[place], self.view(tasks[place]), place))

        return await it.map(group, range(len(tasks)))

    async def play_group(self, it: Iteration, task: Task, skills: Skills, *label: object) -> list[Episode]:
        """`rollout.group` episodes of one task. The label keeps their seeds apart from all others of the iteration."""

        async def member(number: int) -> Episode:
            episode = await it.actor.play(task, it.seed(task.id, *label, number), skills)
            if episode.trainable:
                await self.annotate(it, episode)
            return episode

        return await asyncio.gather(*map(member, range(self.config.rollout.group)))

    async def annotate(self, it: Iteration, episode: Episode) -> None:
        """Called the moment an episode ends, while others still play; also for each replayed episode."""

    def review(self, it: Iteration) -> None:
        """All episodes are in. An `OpidError` from here stops the run with its last iteration saved."""

    def passes(self, it: Iteration, groups: Sequence[Group]) -> list[Pass]:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must keep, as JSON values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    async def close(self) -> None:
        pass

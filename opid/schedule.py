"""Which tasks an iteration plays: a function of the seed and the iteration alone, so a resume needs no state."""

import functools
import random

from opid.config import Config
from opid.errors import OpidError
from opid.records import Task
from opid.section import suggest
from opid.suite import Suite


def split_tasks(suite: Suite, split: str) -> list[Task]:
    suite.check_split(split)
    tasks = suite.tasks(split)
    if not tasks:
        raise OpidError(f"{type(suite).__name__} has no tasks in its split {split!r}. Check its data and its options.")
    if len({task.id for task in tasks}) < len(tasks):
        raise OpidError(f"{type(suite).__name__} gives two tasks of {split!r} the same id.")
    return tasks


class TaskSchedule:
    """Walks through the training split, shuffled anew each epoch."""

    def __init__(self, suite: Suite, config: Config) -> None:
        tasks, held_out = split_tasks(suite, config.rollout.split), config.rollout.held_out_types
        types = sorted({task.type for task in tasks})
        if unknown := [name for name in held_out if name not in types]:
            raise OpidError(f"rollout.held_out_types: no task has the type {unknown[0]}. {suggest(unknown[0], types)}")
        self.tasks = sorted((task for task in tasks if task.type not in held_out), key=lambda task: task.id)
        if not self.tasks:
            raise OpidError("rollout.held_out_types leaves no task to train on.")
        self.seed, self.per_step = config.seed, config.rollout.tasks
        self._epoch = functools.lru_cache(maxsize=2)(self._shuffled)

    def _shuffled(self, epoch: int) -> list[Task]:
        return random.Random(f"{self.seed}/{epoch}").sample(self.tasks, len(self.tasks))

    def __getitem__(self, step: int) -> list[Task]:
        draws = (divmod(draw, len(self.tasks)) for draw in range((step - 1) * self.per_step, step * self.per_step))
        return [self._epoch(epoch)[place] for epoch, place in draws]

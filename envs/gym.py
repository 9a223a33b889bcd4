"""Any text environment with Gymnasium's interface: observations and actions are strings, and a task is a seed."""

import functools
from typing import Any

from pydantic import PositiveInt

from opid import OpidError, Section, Step, Suite, Task
from opid.plugins import find

TEST_SEEDS_START = 1_000_000


class GymEpisode:
    def __init__(self, env: Any, seed: int, options: "Gym.Options") -> None:
        self.env, self.seed, self.options = env, seed, options

    def reset(self) -> Step:
        observation, info = self.env.reset(seed=self.seed)
        return Step(observation, info.get(self.options.commands_key, ()))

    def step(self, action: str) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        key = self.options.success_key
        if terminated and key not in info:  # a reward may be dense, so it cannot say who won
            raise OpidError(
                f"the episode ended with no {key!r} in its info. Set env.success_key to one of {list(info)}."
            )
        success, commands = bool(info.get(key)), info.get(self.options.commands_key, ())
        return Step(observation, commands, float(reward), float(success), terminated or truncated, success)

    def close(self) -> None:
        self.env.close()


class Gym(Suite):
    class Options(Section):
        id: str
        """An id for `gymnasium.make`, or `file.py:Class`."""
        arguments: dict[str, Any] = {}
        """For the environment's constructor."""
        task: str = "Do what the first observation asks."
        """The task sentence in every prompt."""
        train_tasks: PositiveInt = 1000
        """How many seeds the training split has."""
        test_tasks: PositiveInt = 100
        """How many other seeds the test split has."""
        success_key: str = "is_success"
        """The entry of `info` that says whether the episode succeeded."""
        commands_key: str = "admissible_commands"
        """The entry of `info` that lists commands, if there is one."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        try:
            if ".py:" in options.id:
                self.make = functools.partial(find("env", options.id), **options.arguments)
            else:
                import gymnasium

                self.make = functools.partial(gymnasium.make, options.id, disable_env_checker=True, **options.arguments)
            self.make().close()
        except Exception as error:
            raise OpidError(f"cannot make the environment env.id={options.id}: {error}") from None

    def tasks(self, split: str) -> list[Task]:
        self.check_split(split)
        seeds = range(min(self.options.train_tasks, TEST_SEEDS_START))
        if split == "test":
            seeds = range(TEST_SEEDS_START, TEST_SEEDS_START + self.options.test_tasks)
        return [Task(f"{seed:07d}", "gym", self.options.task) for seed in seeds]

    def open(self, task: Task) -> GymEpisode:
        return GymEpisode(self.make(), int(task.id), self.options)

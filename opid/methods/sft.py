"""Supervised warm starts: the same loop, with the environment's scripted player in place of the policy."""

import math
import random
from collections.abc import Sequence

from pydantic import PositiveInt

from opid.batch import Pass, Rows, Term
from opid.config import Config
from opid.errors import OpidError
from opid.iteration import Iteration
from opid.method import Method
from opid.plugins import Choice
from opid.prompts import Prompter
from opid.records import Episode, Group, Row, Skills, Task, Turn
from opid.retroformer.options import ReflectorOptions
from opid.retroformer.wording import Attempt, Wording, ask
from opid.rollout import Actor
from opid.schedule import TaskSchedule
from opid.section import Schedule, Section, value_at
from opid.suite import Suite, open_suite

REFLECTIONS_PER_FAILURE = 6  # they share their prompt, so more cost little
RETRIED = 0.8  # the share of failures


class SFT(Method):
    class Options(Section):
        also: list[Choice] = []
        """Further environments. Each adds `rollout.tasks` tasks of its own to every iteration."""
        carelessness: Schedule = 0.0
        """How many mistakes the demonstrator teaches. A model for studying RL needs some left to unlearn."""
        reflect_from: PositiveInt | None = None
        """From this iteration on, also teach to write reflections on a failure, and to retry under one."""

    uses_reference = False

    def __init__(self, options: Options, config: Config, suite: Suite) -> None:
        super().__init__(options, config, suite)
        self.others = [(other, TaskSchedule(other, config)) for other in map(open_suite, options.also)]
        for world in [] if config.replay else [suite, *(other for other, _ in self.others)]:
            if not world.supplies("demonstrator"):
                raise OpidError(
                    f"{type(world).__name__} has no demonstrator. Set replay=RUN to learn a run's successes."
                )
            if config.prompt.reply == "reasoned":
                raise OpidError("demonstrations hold no reasoning. Set prompt.reply to tagged or bare.")
            if options.reflect_from and not world.supplies("scripted_reflection"):
                raise OpidError(f"{type(world).__name__} has no scripted reflections. Unset method.reflect_from.")
        self.wording = Wording(ReflectorOptions(), config.prompt)

    async def rollout(self, it: Iteration, tasks: Sequence[Task]) -> list[Group]:
        actor, prompter = it.actor, it.actor.prompter
        carelessness = value_at(self.options.carelessness, it.step)
        work = [(actor, task) for task in tasks]
        for suite, schedule in self.others:
            other = Prompter(prompter.config, prompter.template, suite, prompter.chat)
            work += [(Actor(other, actor.engine, actor.config, actor.temperature), task) for task in schedule[it.step]]

        async def group(place: int) -> Group:
            actor, task = work[place]
            seeds = [it.seed(place, member) for member in range(self.config.rollout.group)]
            episodes = [await demonstrate(actor, task, random.Random(seed), carelessness) for seed in seeds]
            if it.step >= (self.options.reflect_from or math.inf):
                episodes += await self._retry(actor, task, random.Random(it.seed(place, "retry")), carelessness)
            return Group(task, episodes)

        return await it.map(group, range(len(work)))

    async def _retry(self, actor: Actor, task: Task, rng: random.Random, carelessness: float) -> list[Episode]:
        """A failure that teaches nothing but reflections on it, and often a second try under one of them."""
        failed = await demonstrate(actor, task, rng, 1.0, as_taught=True)
        if failed.success or not failed.trainable:
            return []
        notes = [actor.suite.scripted_reflection(failed, rng) for _ in range(REFLECTIONS_PER_FAILURE)]
        for turn in failed.turns:
            turn.notes = {"reflections": notes} if turn is failed.turns[-1] else {}
        if rng.random() >= RETRIED:
            return [failed]
        return [failed, await demonstrate(actor, task, rng, carelessness, self.wording.remember(notes[:1]))]

    async def close(self) -> None:
        for suite, _ in self.others:
            suite.close()

    def passes(self, it: Iteration, groups: Sequence[Group]) -> list[Pass]:
        episodes = [episode for group in groups for episode in group.episodes if episode.trainable]
        batch = Rows([_rows(it.actor.prompter, self.wording, episode) for episode in episodes])
        return [Pass(batch, [Term("cross_entropy", 1.0, lambda now: -now.logp)])]


async def demonstrate(
    actor: Actor,
    task: Task,
    rng: random.Random,
    carelessness: float,
    memory: Skills | None = None,
    as_taught: bool = False,
) -> Episode:
    """`as_taught` plays the lessons themselves, with all their mistakes."""
    suite, prompter = actor.suite, actor.prompter
    async with actor.open(task) as session:
        step = await session.reset()
        player = suite.demonstrator(task, session.env, rng, carelessness)
        if memory:
            player.skills = memory
            player.follow(memory.bank)
        episode = Episode(task, player.skills)
        while not step.done and len(episode.turns) < actor.max_turns:
            turn = Turn(*suite.show(step))
            move = player.act(turn.observation, turn.commands)
            if as_taught:
                move.action = move.lessons[player.skills]
            episode.turns.append(turn)
            prompter.fit(episode)
            turn.action = move.action
            turn.response = prompter.chat.reply(suite.write_reply(move.action, prompter.style))
            turn.text = prompter.chat.decode(turn.response.tolist())
            turn.notes["lessons"] = [
                [*view, suite.write_reply(action, prompter.style)] for view, action in move.lessons.items()
            ]
            step = await session.step(move.action)
            turn.reward = step.reward
    episode.final_observation, episode.success, episode.score = suite.show(step)[0], step.success, step.score
    return episode


def _rows(prompter: Prompter, wording: Wording, episode: Episode) -> list[Row]:
    """A demonstration's lessons, whatever its outcome. Of the policy's own play, the turns of a success."""
    rows = []
    for index, turn in enumerate(episode.turns):
        for *view, reply in turn.notes.get("lessons", ()):
            rows.append(Row(prompter.prompt(episode, index, Skills(*view)), prompter.chat.reply(reply)))
        if episode.success and "lessons" not in turn.notes:
            rows.append(Row(prompter.prompt(episode, index), turn.response))
        if reflections := turn.notes.get("reflections"):
            question = ask(prompter.chat, wording.question(Attempt.of(episode), [], prompter.chat))
            rows += [Row(question, prompter.chat.reply(reflection)) for reflection in reflections]
    return rows

"""Skill0.5 (arXiv 2605.28424): internalise a bank's general skills, and keep using its specific ones.

The policy always plays with the task's specific skills. Each task is then routed by its pass rate p:

    hard, p = 0            play again with the general skills too, and distil the successes by a top-k JSD
    medium, p <= threshold GRPO
    easy, p > threshold    play again with no skills, and add to GRPO's advantage how much the skills helped

Unlike the released code, the gain and its anchor are both pass rates, an all-hard batch is still distilled, evaluation
hides the general skills, and the windows are checkpointed.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from opid.batch import Batch, Pass, Scored, Term
from opid.config import Config
from opid.credit import EPSILON, turn_scores
from opid.errors import OpidError
from opid.iteration import Iteration
from opid.methods.skill_grpo import SkillGRPO, open_bank
from opid.methods.teacher import SourceOptions
from opid.records import Episode, Group, Skills, Task
from opid.suite import Suite

TIERS = ("easy", "medium", "hard")  # in the order of their passes


def advance(window: list[float], values: Sequence[float], size: int) -> list[float]:
    """The window after it has taken in the mean of `values`, if there are any."""
    return [*window, fmean(values)][-size:] if values else window


def tier_of(rate: float, threshold: float) -> str:
    return "hard" if rate == 0 else "medium" if rate <= threshold + 1e-12 else "easy"  # a tie survives rounding


def topk_jsd(student_logp: Tensor, teacher_logp: Tensor) -> Tensor:
    """[tokens], from log-probabilities [tokens, k] at the teacher's k likeliest ids.

    As released, both sides are renormalised and the student's mass outside them is charged too, which sharpens it.
    """
    p, q = teacher_logp.softmax(1), student_logp.softmax(1)
    p, q, middle = (side.clamp(min=1e-8) for side in (p, q, (p + q) / 2))
    tail = (1 - student_logp.exp().sum(1)).clamp(min=0)
    return ((p * (p / middle).log() + q * (q / middle).log()).sum(1) + math.log(2) * tail) / 2


def utilization_advantage(gains: Tensor, anchor: float, clip: float) -> Tensor:
    """[easy tasks]: how far each task's gain from its skills lies above the usual one."""
    if len(gains) < 2 or gains.std() <= EPSILON:
        return torch.zeros_like(gains)
    return ((gains - anchor) / (gains.std() + EPSILON)).clamp(-clip, clip)


def pass_rate(episodes: Sequence[Episode], per_turn: bool = False) -> float:
    weights = [(len(episode.turns) if per_turn else 1) * episode.trainable for episode in episodes]
    return fmean([episode.success for episode in episodes], weights) if any(weights) else 0.0


class Skill05(SkillGRPO):
    class Options(SourceOptions):
        distill_weight: NonNegativeFloat = 1.0
        """Of the hard tier's JSD. At 0 no guided episode is played, and hard tasks count as medium."""
        top_k: PositiveInt = 64
        """How many of the teacher's likeliest tokens the JSD compares."""
        utilization_weight: NonNegativeFloat = 1.0
        """Of the easy tier's advantage. 0 is the internalize-only ablation: no probe, and easy counts as medium."""
        utilization_clip: PositiveFloat = 3.0
        """That advantage is clipped to plus or minus this."""
        router: bool = True
        """False is the utilize-only ablation: every task is probed as an easy one, and nothing is distilled."""
        window: PositiveInt = 5
        """The threshold is the mean, over this many iterations, of their mean pass rate above zero."""
        anchor_window: PositiveInt = 5
        """A task's gain is compared with the mean gain of this many earlier iterations."""
        warmup_steps: NonNegativeInt = 0
        """Easy tasks count as medium for this many iterations."""
        gain: Literal["pass_rate", "released"] = "pass_rate"
        """`released` measures the gain in turn scores, though its anchor stays a difference of pass rates."""
        all_hard: Literal["hard", "medium"] = "hard"
        """The tier of every task when all of them failed. `medium` is the released rule, which distils nothing."""
        hard_policy_gradient: bool = True
        """The failed episodes of hard tasks get GRPO too, where only the invalid penalty tells them apart."""
        update: Literal["sequential", "joint"] = "sequential"
        """`sequential` gives each tier and the JSD a pass of its own, as released. `joint` sums them (the paper)."""

    options: Options

    def __init__(self, options: Options, config: Config, suite: Suite) -> None:
        super().__init__(options, config, suite)
        self.distills = options.router and options.distill_weight > 0
        if self.distills and not (self.source.bank.general or self.source.bank.mistakes):
            raise OpidError(
                f"{self.source.bank.path} has no general skills to distil. Add some, or set method.distill_weight=0."
            )
        self.rates: list[float] = []
        self.gains: list[float] = []

    def view(self, task: Task) -> Skills:
        return Skills(bank=self.source.text(task, general=False))

    @classmethod
    def evaluation_views(
        cls, options: SourceOptions, config: Config, suite: Suite
    ) -> dict[str, Callable[[Task], Skills]]:
        source = open_bank(options, config, suite)
        return {
            "skills": lambda task: Skills(source.text(task, general=False, evaluating=True)),
            "": lambda _: Skills(),
        }

    def route(self, step: int, groups: Sequence[Group]) -> tuple[dict[str, list[Group]], list[float], float]:
        """The groups of each tier, the window with this iteration in it, and the threshold. It changes no state."""
        options = self.options
        rates = {group: pass_rate(group.episodes) for group in groups if any(e.trainable for e in group.episodes)}
        window = advance(self.rates, list(filter(None, rates.values())), options.window)
        threshold = fmean(window or [0.5])
        in_use = {
            "hard": self.distills and (any(rates.values()) or options.all_hard == "hard"),
            "easy": options.utilization_weight and step > options.warmup_steps,
        }
        tiers: dict[str, list[Group]] = {tier: [] for tier in TIERS}
        for group, rate in rates.items():
            tier = tier_of(rate, threshold) if options.router else "easy"
            tiers[tier if in_use.get(tier) else "medium"].append(group)
        return tiers, window, threshold

    async def rollout(self, it: Iteration, tasks: Sequence[Task]) -> list[Group]:
        async def play(place: int) -> Group:
            task = tasks[place]
            group = Group(task, await self.play_group(it, task, self.view(task), place))
            if self.distills and {episode.success for episode in group.episodes if episode.trainable} == {False}:
                group.extra["guided"] = await self.play_group(it, task, Skills(self.source.text(task)), place, "guided")
            return group

        async def probe(place: int) -> list[Episode]:
            return await self.play_group(it, tasks[place], Skills(), place, "bare")

        groups = await it.map(play, range(len(tasks)))
        easy = [groups.index(group) for group in self.route(it.step, groups)[0]["easy"]]
        for place, episodes in zip(easy, await it.map(probe, easy)):
            groups[place].extra["bare"] = episodes
        return groups

    def passes(self, it: Iteration, groups: Sequence[Group]) -> list[Pass]:
        tiers, self.rates, it.metrics["router/threshold"] = self.route(it.step, groups)
        for tier, members in tiers.items():
            it.metrics[f"router/{tier}"] = len(members) / len(groups)
            for episode in (episode for group in members for episode in group.episodes if episode.turns):
                episode.turns[0].notes["tier"] = tier
        bonus = dict(zip(tiers["easy"], self.utilization(it, tiers["easy"])))
        parts = tiers | {"guided": self.lessons(it, tiers["hard"])}
        if not self.options.hard_policy_gradient:
            del parts["hard"]
        parts = {name: members for name, members in parts.items() if members}
        if self.options.update == "joint" and parts:
            return [self.one_pass(it, parts, bonus)]
        return [self.one_pass(it, {name: members}, bonus) for name, members in parts.items()]

    def utilization(self, it: Iteration, easy: list[Group]) -> list[float]:
        """What each easy task adds to its turns' advantage. It moves the anchor's window on."""
        if not easy:
            return []
        options, released = self.options, self.options.gain == "released"
        pairs = [(group.episodes, self.extra(group, "bare")) for group in easy]
        lifts = [pass_rate(plain, released) - pass_rate(bare, released) for plain, bare in pairs]
        scores = [self.mean_score(plain) - self.mean_score(bare) for plain, bare in pairs]
        gains = torch.tensor(scores if released else lifts, dtype=torch.float64)
        anchor = fmean(self.gains or gains.tolist())
        self.gains = advance(self.gains, lifts, options.anchor_window)
        advantage = utilization_advantage(gains, anchor, options.utilization_clip)
        it.metrics |= {
            "probe/gain": float(gains.mean()),
            "probe/gain_std": float(gains.std()) if len(gains) > 1 else 0.0,
            "probe/anchor": anchor,
            "probe/clipped": float((advantage.abs() == options.utilization_clip).double().mean()),
        }
        return (options.utilization_weight * advantage).tolist()

    def mean_score(self, episodes: Sequence[Episode]) -> float:
        scores = turn_scores([e for e in episodes if e.trainable], self.config.advantage.invalid_penalty)
        return float(scores.mean()) if len(scores) else 0.0

    def lessons(self, it: Iteration, hard: list[Group]) -> list[Group]:
        """The guided successes, as if they had been played without the general skills."""
        lessons = []
        for group in hard:
            won = [episode for episode in self.extra(group, "guided") if episode.trainable and episode.success]
            # The sampler's log-probabilities belong to the guided prompt, and say nothing about these rows.
            turns = [[replace(turn, sampler_logp=()) for turn in episode.turns] for episode in won]
            episodes = [replace(e, skills=self.view(group.task), turns=own) for e, own in zip(won, turns)]
            lessons += [Group(group.task, episodes)] if episodes else []
        if hard:
            it.metrics["guided/success"] = fmean(pass_rate(group.extra["guided"]) for group in hard)
        return lessons

    def extra(self, group: Group, view: str) -> list[Episode]:
        if view not in group.extra:
            raise OpidError(
                f"the episodes in {self.config.replay} hold no {view} rollouts of {group.task.id}. "
                "Replay a skill05 run that was routed with the same settings."
            )
        return group.extra[view]

    def one_pass(self, it: Iteration, parts: dict[str, list[Group]], bonus: dict[Group, float]) -> Pass:
        """The sum of some tiers' losses, each averaged over its own tokens."""
        names, groups = zip(*((name, group) for name, members in parts.items() for group in members))
        batch = Batch(groups, it.actor.prompter)
        turns = {part: torch.tensor([name == part for name in names])[batch.group] for part in parts}
        guided = turns.pop("guided", torch.zeros_like(batch.first))
        work = Pass(batch, [], self.config.loss.aggregation)
        if turns:
            added = torch.tensor([bonus.get(group, 0.0) for group in groups], dtype=torch.float64)[batch.group]
            advantage = batch.to_tokens((self.outcome_advantage(batch) + added) * ~guided)
            terms = [self.policy_term(it, batch, advantage), *self.regularizers(it, batch)]
            work.terms += [replace(t, name=f"{tier}/{t.name}", turns=turns[tier]) for tier in turns for t in terms]
        if guided.any():
            self.add_distillation(it, work, batch, guided)
        return work

    def add_distillation(self, it: Iteration, work: Pass, batch: Batch, guided: Tensor) -> None:
        view = [Skills(self.source.text(e.task)) if on else None for (e, _), on in zip(batch.places, guided.tolist())]
        with it.timed("teacher"):
            rows = it.teacher_rows(batch, view)
            scores = it.policy.score(list(rows.values()), top_k=self.options.top_k)
        index, shape = batch.tokens_of(list(rows)), (len(batch.old_logp), scores.ids.shape[1])
        work.ids = scores.ids.new_zeros(shape).index_copy(0, index, scores.ids)
        teacher_logp = scores.ids_logp.new_zeros(shape).index_copy(0, index, scores.ids_logp)
        scored = torch.tensor([turn in rows for turn in range(len(batch.rows))])

        def loss(now: Scored) -> Tensor:
            return topk_jsd(now.ids_logp, now.take(teacher_logp))

        work.terms.append(Term("jsd", self.options.distill_weight, loss, turns=scored))

    def state_dict(self) -> dict[str, Any]:
        return {"rates": self.rates, "gains": self.gains}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rates, self.gains = state["rates"], state["gains"]

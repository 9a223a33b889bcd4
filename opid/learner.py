"""Turns passes into optimiser steps. The gradient is the same under any token budget, on any number of ranks."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from opid import ranks
from opid.batch import Pass, Rows, Scored
from opid.config import OptimConfig, ZeroConfig
from opid.errors import OpidError
from opid.losses import token_weights
from opid.optimizer import Optimizer
from opid.scorer import Scorer, memory_advice
from opid.section import value_at

MAX_SKIPPED_IN_A_ROW = 5


def minibatches(turn_counts: Sequence[int], size: int | None, rng: random.Random) -> list[list[int]]:
    """Turn indices, cut between shuffled episodes into parts of about equal size, near `size`."""
    episodes, total = [], 0
    for count in turn_counts:
        episodes.append(range(total, total + count))
        total += count
    rng.shuffle(episodes)
    parts: list[list[int]] = [[] for _ in range(math.ceil(total / size) if size else 1)]
    placed = 0
    for episode in filter(None, episodes):
        parts[placed * len(parts) // total] += episode
        placed += len(episode)
    return [part for part in parts if part]


class Learner:
    """Trains one model. Every rank is given the same passes, and runs its share of each minibatch."""

    optimizer: Optimizer

    def __init__(self, scorer: Scorer, config: OptimConfig, zero: ZeroConfig) -> None:
        self.scorer, self.config = scorer, config
        self.zero = zero.model_copy(update={"stage": zero.stage_for(ranks.count())})
        self.team = {"policy": self}
        self.skipped_in_a_row = 0
        self.moved = False  # by an optimiser step since the last `settle`
        self.between_steps: Callable[[], None] = lambda: None  # all ranks call it together, and it may stop the update

    def add(self, name: str, scorer: Scorer, config: OptimConfig) -> "Learner":
        """A learner for a second model, such as a critic, that is sharded and checkpointed with this one."""
        self.team[name] = Learner(scorer, config, self.zero)
        return self.team[name]

    def start(self) -> None:
        """From here on, a model may be sharded and cannot be copied."""
        for learner in self.team.values():
            if self.zero.stage:
                from opid.zero import ZeroOptimizer

                learner.optimizer = ZeroOptimizer(learner.scorer, learner.config, self.zero)
            else:
                learner.optimizer = Optimizer(learner.scorer, learner.config)

    def settle(self) -> None:
        for learner in self.team.values():
            learner.moved = False

    def save(self, folder: Path) -> None:
        for name, learner in self.team.items():
            learner.optimizer.save(folder / name)

    def load(self, folder: Path) -> None:
        for name, learner in self.team.items():
            learner.optimizer.load(folder / name)

    def update(self, passes: Sequence[Pass], step: int, seed: int) -> dict[str, float]:
        self.between_steps()
        rng = random.Random(seed)
        plan = [
            (work, turns)
            for work in passes
            for turns in minibatches(work.batch.turn_counts, self.config.minibatch, rng)
        ]
        # The first minibatch sees the old weights anyway. The others are scored now, before any step.
        for work in passes:
            later = [turn for other, turns in plan[1:] if other is work for turn in turns]
            needed = _needed(work, [term.uses_old_logp for term in work.terms]).tolist()
            self._score_old(work.batch, [turn for turn in later if needed[turn]])

        lr = value_at(self.config.lr, step)
        history, skipped = defaultdict(list), 0
        with memory_advice("optim.token_budget, or set model.recompute=true"):
            for number, (work, turns) in enumerate(plan):
                self.between_steps()
                metrics = self._step(work, turns, lr, first=number == 0)
                skipped += metrics is None
                for name, value in (metrics or {}).items():
                    history[name].append(value)
        self.scorer.version += 1
        means = {name: sum(values) / len(values) for name, values in history.items()}
        return {"loss": 0.0} | means | {"lr": lr, "optimizer_steps": len(history["loss"]), "skipped_steps": skipped}

    def _score_old(self, batch: Rows, turns: list[int]) -> None:
        unknown = batch.turn_sums(batch.old_logp).isnan().tolist()
        if turns := [turn for turn in turns if unknown[turn]]:
            batch.old_logp[batch.tokens_of(turns)] = self.scorer.score([batch.rows[t] for t in turns]).logp.float()

    def _step(self, work: Pass, turns: list[int], lr: float, first: bool) -> dict[str, float] | None:
        """One minibatch. Its metrics are empty if it had nothing to teach, and None if it was not finite."""
        batch, terms = work.batch, [term for term in work.terms if term.weight]
        inside = torch.zeros(len(batch.rows), dtype=torch.bool).index_fill(0, torch.tensor(turns), True)
        # Each token's share of the whole minibatch is fixed here, so micro-batches only ever add up.
        counted = [inside if term.turns is None else inside & term.turns for term in terms]
        shares = [batch.to_tokens(token_weights(batch.lengths, mask, work.aggregation)) for mask in counted]
        turns = (inside & _needed(work, [True] * len(work.terms))).nonzero()[:, 0].tolist()

        if not turns:
            return {}

        totals, seen = torch.zeros(len(terms), device=ranks.device()), []
        trees = self.scorer.pack([batch.rows[turn] for turn in turns])
        for tree in trees:
            index = batch.tokens_of([turns[row] for row in tree.rows])
            ids = None if work.ids is None or not tree.rows else work.ids[index]
            scores = self.optimizer.module(tree, entropy=any(term.uses_entropy for term in terms), ids=ids)
            # All that a filler contributes. ZeRO-3 hangs unless every rank's loss reaches the same outputs.
            loss = 0 * (scores.logp.sum() + scores.entropy.sum() + scores.ids_logp.sum())
            if tree.rows:
                old_logp = batch.old_logp[index].to(scores.logp)
                if first:
                    seen.append((index, scores.logp.detach().float().cpu()))
                old_logp = scores.logp.detach() if first else old_logp.where(~old_logp.isnan(), scores.logp.detach())
                scored = Scored(index, scores.logp, old_logp, scores.entropy, scores.ids_logp)
                values = [(term.per_token(scored) * scored.take(share)).sum() for term, share in zip(terms, shares)]
                loss = loss + sum(term.weight * value for term, value in zip(terms, values))
                totals += torch.stack(values).detach()
            self.optimizer.backward(loss, last=tree is trees[-1])

        reports = ranks.gather((totals.tolist(), seen))
        for index, logp in (pair for _, pairs in reports for pair in pairs):
            batch.old_logp[index], batch.from_sampler[index] = logp, False
        means = [sum(parts) for parts in zip(*(parts for parts, _ in reports))]
        total = sum(term.weight * mean for term, mean in zip(terms, means))
        self.moved = True
        norm = self.optimizer.step(lr, math.isfinite(total))
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if norm is None else 0
        if self.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise OpidError(
                f"the loss or its gradient was not finite {MAX_SKIPPED_IN_A_ROW} times in a row; none of those steps "
                "was taken. Check the rewards and the loss terms, or lower optim.lr."
            )
        metrics = {f"loss/{term.name}": mean for term, mean in zip(terms, means)}
        return None if norm is None else metrics | {"loss": total, "grad_norm": norm}


def _needed(work: Pass, chosen: Sequence[bool]) -> Tensor:
    """[turns]: where any of the chosen terms can change the result."""
    needed = torch.zeros(len(work.batch.rows), dtype=torch.bool)
    for term, wanted in zip(work.terms, chosen):
        if wanted and term.weight:
            needed |= (True if term.turns is None else term.turns) & (True if term.matters is None else term.matters)
    return needed

"""Turns passes into optimiser steps. The gradient is the same under any token budget."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from opid.batch import Pass, Rows, Scored
from opid.config import OptimConfig
from opid.errors import OpidError
from opid.losses import token_weights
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
    def __init__(self, scorer: Scorer, config: OptimConfig, accelerator: Accelerator) -> None:
        self.scorer, self.config, self.accelerator = scorer, config, accelerator
        self.module, *self.optimizers = accelerator.prepare(scorer, *_optimizers(scorer, config))
        self.skipped_in_a_row = 0

    def update(self, passes: Sequence[Pass], step: int, seed: int) -> dict[str, float]:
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
        for group in (group for optimizer in self.optimizers for group in optimizer.param_groups):
            group["lr"] = lr
        history = defaultdict(list)
        with memory_advice("optim.token_budget, or set model.recompute=true"):
            for number, (work, turns) in enumerate(plan):
                for name, value in self._step(work, turns, first=number == 0).items():
                    history[name].append(value)
        means = {name: sum(values) / len(values) for name, values in history.items()}
        taken = len(history["grad_norm"])
        return {"loss": 0.0} | means | {"lr": lr, "optimizer_steps": taken, "skipped_steps": len(plan) - taken}

    def _score_old(self, batch: Rows, turns: list[int]) -> None:
        unknown = batch.turn_sums(batch.old_logp).isnan().tolist()
        if turns := [turn for turn in turns if unknown[turn]]:
            batch.old_logp[batch.tokens_of(turns)] = self.scorer.score([batch.rows[t] for t in turns]).logp.float()

    def _step(self, work: Pass, turns: list[int], first: bool) -> dict[str, float]:
        batch, terms = work.batch, [term for term in work.terms if term.weight]
        inside = torch.zeros(len(batch.rows), dtype=torch.bool).index_fill(0, torch.tensor(turns), True)
        # Each token's share of the whole minibatch is fixed here, so micro-batches only ever add up.
        counted = [inside if term.turns is None else inside & term.turns for term in terms]
        shares = [batch.to_tokens(token_weights(batch.lengths, mask, work.aggregation)) for mask in counted]
        turns = (inside & _needed(work, [True] * len(work.terms))).nonzero()[:, 0].tolist()

        totals = torch.zeros(len(terms), device=self.accelerator.device)
        for tree in self.scorer.pack([batch.rows[turn] for turn in turns]):
            index = batch.tokens_of([turns[row] for row in tree.rows])
            ids = None if work.ids is None else work.ids[index]
            scores = self.module(tree, entropy=any(term.uses_entropy for term in terms), ids=ids)
            if first:
                batch.old_logp[index] = scores.logp.detach().float().cpu()
            old_logp = batch.old_logp[index].to(scores.logp)
            old_logp = old_logp.where(~old_logp.isnan(), scores.logp.detach())  # unknown only where it is moot
            scored = Scored(index, scores.logp, old_logp, scores.entropy, scores.ids_logp)
            values = [(term.per_token(scored) * scored.take(share)).sum() for term, share in zip(terms, shares)]
            self.accelerator.backward(sum(term.weight * value for term, value in zip(terms, values)))
            totals += torch.stack(values).detach()

        metrics = {f"loss/{term.name}": total for term, total in zip(terms, totals.tolist())}
        loss = sum(term.weight * total for term, total in zip(terms, totals.tolist()))
        norm = self._apply_gradient(math.isfinite(loss))
        return {} if norm is None else metrics | {"loss": loss, "grad_norm": norm}

    def _apply_gradient(self, finite: bool) -> float | None:
        """Take the step and return the gradient's norm, unless something is not finite."""
        norm = float(self.accelerator.clip_grad_norm_(self.module.parameters(), self.config.grad_clip))
        finite = finite and math.isfinite(norm)
        for optimizer in self.optimizers:
            if finite:
                optimizer.step()
            optimizer.zero_grad()
        self.skipped_in_a_row = 0 if finite else self.skipped_in_a_row + 1
        if self.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise OpidError(
                f"the loss or its gradient was not finite {MAX_SKIPPED_IN_A_ROW} times in a row; none of those steps "
                "was taken. Check the rewards and the loss terms, or lower optim.lr."
            )
        return norm if finite else None


def _needed(work: Pass, chosen: Sequence[bool]) -> Tensor:
    """[turns]: where any of the chosen terms can change the result."""
    needed = torch.zeros(len(work.batch.rows), dtype=torch.bool)
    for term, wanted in zip(work.terms, chosen):
        if wanted and term.weight:
            needed |= (True if term.turns is None else term.turns) & (True if term.matters is None else term.matters)
    return needed


def _optimizers(scorer: Scorer, config: OptimConfig) -> list[torch.optim.Optimizer]:
    linear = {layer.weight for layer in scorer.model.base_model.modules() if isinstance(layer, nn.Linear)}
    trained = [parameter for parameter in scorer.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in trained if config.name == "muon" and parameter in linear]
    others = [parameter for parameter in trained if config.name != "muon" or parameter not in linear]
    optimizers: list[torch.optim.Optimizer] = [torch.optim.AdamW(others, weight_decay=config.weight_decay, fused=True)]
    if matrices:
        optimizers.append(torch.optim.Muon(matrices, weight_decay=config.weight_decay, adjust_lr_fn="match_rms_adamw"))
    return optimizers

"""What a method can ask for during one iteration: rollouts, scores under any view, and a place for its metrics."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from opid import ranks
from opid.batch import Batch, Rows
from opid.errors import OpidError
from opid.records import Row, Skills
from opid.rollout import Actor, derive_seed
from opid.scorer import Scorer
from opid.weights import BaseWeights


@dataclass
class Iteration:
    step: int  # from 1
    run_seed: int
    actor: Actor
    policy: Scorer
    reference: Scorer | BaseWeights | None
    metrics: dict[str, float] = field(default_factory=dict)
    trusts_sampler: bool = False  # it sampled these episodes, from these weights, with the trainer's own arithmetic

    def seed(self, *parts: object) -> int:
        return derive_seed(self.run_seed, self.step, *parts)

    def count(self, name: str, amount: float = 1) -> None:
        self.metrics[name] = self.metrics.get(name, 0) + amount

    async def map[Item, Result](self, work: Callable[[Item], Awaitable[Result]], items: Sequence[Item]) -> list[Result]:
        """`work` on every item, shared out among the ranks. All rollouts go through here, one call at a time."""
        before = dict(self.metrics)
        results = await ranks.share_out(work, items)
        counted = {name: value - before.get(name, 0) for name, value in self.metrics.items()}
        self.metrics = before
        for counts in ranks.gather(counted):
            for name, amount in counts.items():
                self.count(name, amount)
        return results

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.count(f"time/{phase}", time.perf_counter() - start)

    def reference_logp(self, batch: Rows) -> Tensor:
        assert self.reference, "a reference model is kept only when loss.kl_weight is above 0"
        with self.timed("reference"):
            return self.reference.score(batch.rows).logp

    def reuse_sampler(self, batch: Rows) -> None:
        """Take the old log-probabilities from the sampler, where a pass of their own would give the same numbers."""
        if self.trusts_sampler and isinstance(batch, Batch):
            unknown = batch.old_logp.isnan()
            batch.old_logp[unknown] = batch.sampler_logp[unknown]
            batch.from_sampler |= unknown

    def teacher_rows(self, batch: Batch, view: Sequence[Skills | None]) -> dict[int, Row]:
        """The sampled responses under other skills, by turn. A prompt that overflows is skipped, never cut."""
        prompter, rows = self.actor.prompter, {}
        limit = prompter.config.max_tokens + prompter.config.skill_tokens
        for turn, skills in enumerate(view):
            if skills is not None:
                row = Row(prompter.prompt(*batch.places[turn], skills), batch.rows[turn].response)
                if len(row.prompt) <= limit and len(row.prompt) + len(row.response) <= self.policy.context:
                    rows[turn] = row
                else:
                    self.count("teacher/overflows")
        if not rows and any(skills is not None for skills in view):
            raise OpidError(
                f"no teacher prompt fits in {limit} tokens. Raise prompt.skill_tokens, or shorten the skills."
            )
        return rows

    def teacher_gaps(self, batch: Batch, *views: Sequence[Skills | None]) -> list[tuple[Tensor, Tensor]]:
        """For each view (skills or None per turn): teacher minus student log-probs [tokens], and the turns scored.

        Students and teachers go into the same trees, so that they share their prompts and their arithmetic.
        """
        with self.timed("teacher"):
            teachers = [self.teacher_rows(batch, view) for view in views]
            self.reuse_sampler(batch)
            unknown = batch.turn_sums(batch.old_logp).isnan().tolist()
            students = sorted({turn for rows in teachers for turn in rows if unknown[turn] or not self.trusts_sampler})
            rows = [batch.rows[turn] for turn in students] + [row for rows in teachers for row in rows.values()]
            indices = [batch.tokens_of(list(turns)) for turns in (students, *teachers)]
            old_logp, *teacher_logps = self.policy.score(rows).logp.split([len(index) for index in indices])
            batch.old_logp[indices[0]] = old_logp
            results = []
            for turns, index, teacher_logp in zip(teachers, indices[1:], teacher_logps):
                gap = torch.zeros(len(batch.old_logp), dtype=torch.float64)
                gap[index] = teacher_logp.double() - batch.old_logp[index]
                scored = torch.tensor([turn in turns for turn in range(len(batch.rows))], dtype=torch.bool)
                results.append((gap, scored))
            return results

"""The reference recipe: one OPID iteration as the authors' trainer runs it, written afresh. It is not verl.

Every turn is an unpadded row with logits at every position. Old, teacher and reference scores are separate passes,
activations are recomputed, and episodes move in lock-step. It has our engine, environment and prompts.
It is spared two things that the original does: generating for finished episodes, and a softmax at prompt positions.
"""

import asyncio
import copy
import functools
import itertools
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from opid import Episode, Skills, Turn
from opid.agent import Agent
from opid.attention import ragged_attention
from opid.credit import group_advantage, turn_scores
from opid.engines import Request
from opid.learner import minibatches
from opid.losses import clipped_loss, kl_loss
from opid.records import Row
from opid.rollout import derive_seed


def attend_rows(lengths, dtype, device):
    starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)

    def attend(layer, query, key, value, scale):
        if query.is_cuda and dtype == torch.bfloat16:
            states = (part.transpose(0, 1).to(dtype) for part in (query, key, value))
            return ragged_attention(*states, starts, starts, max(lengths), max(lengths), scale)
        rows = zip(*(part[None].split(lengths, 2) for part in (query, key, value)))
        settings = {"is_causal": True, "scale": scale, "enable_gqa": True}
        return torch.cat([F.scaled_dot_product_attention(*row, **settings)[0].transpose(0, 1) for row in rows])

    return attend


class Recipe:
    def __init__(self, config, suite, budget):
        self.config, self.suite, self.budget = config, suite, budget
        plain = config.model_copy(update={"model": config.model.model_copy(update={"compile": False})})
        self.agent = Agent(plain, suite, config.model.name, training=True)
        self.agent.config = config  # its engine is compiled if ours is
        self.model = self.agent.policy.model
        self.reference = copy.deepcopy(self.model).requires_grad_(False)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), weight_decay=config.optim.weight_decay, fused=True)
        self.recompute = True
        for layer in self.model.base_model.layers:
            layer.forward = functools.partial(self._layer, layer.forward)
        self.agent.engine.wake()

    def _layer(self, forward, *inputs, **settings):
        forward = functools.partial(forward, **settings)
        recompute = self.recompute and torch.is_grad_enabled()
        return checkpoint(forward, *inputs, use_reentrant=False) if recompute else forward(*inputs)

    async def rollout(self, tasks, step):
        config, agent = self.config.rollout, self.agent
        members = [(place, member) for place in range(len(tasks)) for member in range(config.group)]
        episodes = [Episode(tasks[place]) for place, _ in members]
        seeds = [derive_seed(0, step, tasks[place].id, place, member) for place, member in members]
        envs = [self.suite.open(episode.task) for episode in episodes]
        steps = [env.reset() for env in envs]
        for number in range(1, config.max_turns + 1):
            live = [index for index, now in enumerate(steps) if not now.done]
            requests = []
            for index in live:
                episodes[index].turns.append(Turn(*self.suite.show(steps[index])))
                prompt = agent.prompter.fit(episodes[index])
                requests.append(Request(prompt, config.max_tokens, 1.0, derive_seed(seeds[index], number)))
            for index, reply in zip(live, await asyncio.gather(*map(agent.engine.generate, requests))):
                turn = episodes[index].turns[-1]
                turn.response, turn.text = reply.tokens, agent.chat.decode(reply.tokens.tolist())
                turn.action, turn.valid = self.suite.parse(turn.text, agent.prompter.style)
                steps[index] = envs[index].step(turn.action)
                turn.reward, episodes[index].success = steps[index].reward, steps[index].success
        return episodes

    def micro_batches(self, rows, chosen):
        batch, size = [], 0
        for index in chosen:
            if batch and size + sum(map(len, rows[index])) > self.budget:
                yield batch
                batch, size = [], 0
            batch.append(index)
            size += sum(map(len, rows[index]))
        yield batch

    def forward(self, model, rows):
        """The whole distribution at each response token, and the sampled token's log-probability."""
        device, lengths = model.device, [sum(map(len, row)) for row in rows]
        tokens = torch.from_numpy(np.concatenate([part for row in rows for part in row])).to(device).long()
        positions = torch.cat([torch.arange(length) for length in lengths]).to(device)
        ends = itertools.accumulate(lengths)
        targets = torch.cat([torch.arange(end - len(row.response), end) for end, row in zip(ends, rows)]).to(device)
        with self.agent.policy.autocast():
            attend = attend_rows(lengths, self.agent.policy.dtype, device)
            logits = model(input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attend).logits
        logp = logits.squeeze(0).index_select(0, targets - 1).float().log_softmax(-1)
        return logp, logp.gather(1, tokens[targets, None])[:, 0]

    @torch.no_grad()
    def score(self, model, rows):
        batches = self.micro_batches(rows, range(len(rows)))
        logp = torch.cat([self.forward(model, [rows[index] for index in batch])[1] for batch in batches])
        return logp.split([len(row.response) for row in rows])

    async def iterate(self, tasks, step, timed):
        """Returns the update, which it has run once, so that it can be timed again without recomputation."""
        config, prompter = self.config, self.agent.prompter
        with timed("rollout"):
            episodes = await self.rollout(tasks, step)
            analyses = [self.suite.analyze(episode, 5) for episode in episodes]
        self.agent.engine.sleep()
        rows, taught = [], []
        for episode, analysis in zip(episodes, analyses):
            for index, turn in enumerate(episode.turns):
                critical = analysis.step_skills.get(index)
                skills = Skills(step=critical) if critical else Skills(episode=analysis.episode_skill)
                rows.append(Row(prompter.prompt(episode, index), turn.response))
                taught.append(Row(prompter.prompt(episode, index, skills), turn.response))
        with timed("old"):
            old = self.score(self.model, rows)
        with timed("teacher"):
            teacher = self.score(self.model, taught)
        with timed("reference"):
            initial = self.score(self.reference, rows)
        counts = [len(episode.turns) for episode in episodes]
        groups = (torch.arange(len(episodes)) // config.rollout.group).repeat_interleave(torch.tensor(counts))
        outcome = group_advantage(turn_scores(episodes, config.advantage.invalid_penalty), groups).tolist()
        advantage = [a + config.method.episode_weight * (t - o) for a, t, o in zip(outcome, teacher, old)]
        plan = minibatches(counts, config.optim.minibatch, random.Random(derive_seed(0, step, "minibatches")))
        update = functools.partial(self.update, rows, plan, old, advantage, initial, 1e-6 * step)
        with timed("update"):
            update()
        self.agent.engine.wake()
        return update

    def update(self, rows, plan, old, advantage, initial, lr):
        loss_config = self.config.loss
        self.optimizer.param_groups[0]["lr"] = lr
        for minibatch in plan:
            tokens = sum(len(rows[index].response) for index in minibatch)
            for batch in self.micro_batches(rows, minibatch):
                everything, logp = self.forward(self.model, [rows[index] for index in batch])
                old_logp, gain, reference = (torch.cat([part[i] for i in batch]) for part in (old, advantage, initial))
                loss = clipped_loss(logp, old_logp, gain, 0.2, 0.2, loss_config.dual_clip)
                loss = loss + loss_config.kl_weight * kl_loss(logp, reference, "k3")
                loss = loss + loss_config.entropy_weight * (everything.exp() * everything).sum(1)
                del everything
                (loss.sum() / tokens).backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.config.optim.grad_clip)
            self.optimizer.step()
            self.optimizer.zero_grad()

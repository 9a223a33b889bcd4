"""Runs a method's own code on a vector case. Only the model is replaced: it returns the recorded log-probabilities."""

from types import SimpleNamespace

import torch

from opid import Analysis, Episode, Group, Task, Turn
from opid.batch import Batch, Scored
from opid.config_file import load_config
from opid.iteration import Iteration
from opid.losses import token_weights
from opid.records import as_tokens
from opid.suite import open_suite

from .helpers import assert_matches, column

FIELDS = ("old_logp", "episode_teacher_logp", "step_teacher_logp", "teacher_logp")
COMMON = ("model.name=unused", "loss.kl_weight=0")


def method_for(name, **settings):
    """A method whose skills come from a bank gets one that covers every task."""
    if name not in ("grpo", "opid", "gigpo", "rloo", "ppo"):
        settings = {"method__skills__path": "tests/toy_bank.json", "method__skills__retrieval": "all"} | settings
    config = load_config("tests/toy.yaml", [*COMMON, f"method.name={name}", *map(_override, settings.items())])
    method, options = config.method.resolve("method")
    return method(options, config, open_suite(config.env))


def case_method(name, params):
    """The method under a case's parameters."""
    shared = ("invalid_penalty", "divide_by_std")
    return method_for(name, **{f"{'advantage' if k in shared else 'method'}__{k}": v for k, v in params.items()})


def _override(setting):
    key, value = setting
    return f"{key.replace('__', '.')}={'null' if value is None else value}"


class Recorded:
    """Stands in for the prompter and the scorer. A prompt is (turn number, which log-probabilities it has)."""

    config = SimpleNamespace(max_tokens=99, skill_tokens=0)
    context = 999

    def __init__(self, case, step=1):
        """The vectors give a lone episode its raw score, so here every episode counts as having peers."""
        groups, self.turns = {}, []
        for one in case["input"]:
            episode = Episode(Task(one.get("group", ""), "any", "any"), success=one.get("success", False))
            if analysis := one.get("analysis"):
                steps = {int(turn): skill for turn, skill in analysis["step_skills"].items()}
                episode.analysis = Analysis(analysis["episode_skill"], steps)
            for turn in one["turns"]:
                response = as_tokens([0] * len(turn.get("old_logp", turn.get("value", [0]))))
                fields = {name: turn[name] for name in ("valid", "reward") if name in turn}
                fields["notes"] = {"number": len(self.turns)}
                episode.turns.append(Turn(turn.get("observation", ""), response=response, **fields))
                self.turns.append(turn)
            groups.setdefault(episode.task.id, Group(episode.task, [])).episodes.append(episode)
        self.groups = list(groups.values())
        self.batch = Batch(self.groups, self)
        self.batch.old_logp = self.batch.old_logp.double()
        self.has_peers, self.batch.has_peers = self.batch.has_peers, torch.ones_like(self.batch.first)
        self.it = Iteration(step, 0, SimpleNamespace(prompter=self), self, self)

    def prompt(self, episode, index, skills=None):
        field = 0 if not skills or not any(skills) else 2 if skills.step else 1 if skills.episode else 3
        return as_tokens([episode.turns[index].notes["number"], field])

    def score(self, rows):
        recorded = [logp for row in rows for logp in self.turns[row.prompt[0]][FIELDS[row.prompt[1]]]]
        return SimpleNamespace(logp=torch.tensor(recorded, dtype=torch.float64))

    def advantage_of(self, method):
        """[tokens], in the case's order. At a ratio of 1, the policy term is minus the advantage."""
        zeros = torch.zeros_like(self.batch.old_logp)
        term = method.terms(self.it, self.batch)[0]
        return self.in_input_order(-term.per_token(Scored(torch.arange(len(zeros)), *[zeros] * 4)), per_token=True)

    def per_turn(self, per_token):
        """A value that all of a turn's tokens share, from and in the case's order."""
        turns = per_token.split(self.in_input_order(self.batch.lengths).tolist())
        assert all(len(turn.unique()) == 1 for turn in turns)
        return torch.stack([turn[0] for turn in turns])

    def in_input_order(self, values, per_token=False):
        """The batch puts a group's episodes together, and a case may not."""
        order = torch.tensor([turn.notes["number"] for turn in self.batch.turns]).argsort().tolist()
        if isinstance(values, list):
            return [values[turn] for turn in order]
        return values[self.batch.tokens_of(order) if per_token else order]


def assert_loss(case, per_token, field="logp", counted=None):
    """Check a loss and its gradient. `per_token` takes the column that the gradient is for."""
    values = column(case, field).requires_grad_()
    lengths = torch.tensor([len(turn[field]) for one in case["input"] for turn in one["turns"]])
    counted = torch.ones(len(lengths), dtype=torch.bool) if counted is None else counted
    shares = token_weights(lengths, counted, case["params"].get("aggregation", "token_mean"))
    loss = (per_token(values) * shares.repeat_interleave(lengths)).sum()
    assert_matches(loss, case, "loss")
    assert_matches(torch.autograd.grad(loss, values)[0], case, f"grad_{field}")


def bank_source(path, **options):
    settings = {"path": path, "retrieval": "type"} | options
    return method_for("skill_grpo", **{f"method__skills__{name}": value for name, value in settings.items()}).source

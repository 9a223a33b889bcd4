"""An environment of your own, with JSON tool calls: opid train examples/ledger.yaml"""

import json
import random
import re

from opid import Action, Section, Step, Suite, Task


class Accounts:
    def __init__(self, balances):
        self.balances = balances

    def reset(self):
        return Step(f"The accounts are {', '.join(self.balances)}.")

    def step(self, action):
        match json.loads(action):
            case {"tool": "balance", "account": str(name)}:
                return Step(f"Balance: {self.balances.get(name, 'no such account')}")
            case {"tool": "answer", "total": total}:
                right = total == sum(self.balances.values())
                return Step("Answered.", reward=float(right), score=float(right), done=True, success=right)
        return Step("That is not one of the tool calls.")


class Ledger(Suite):
    class Options(Section):
        accounts: int = 2

    instructions = 'Tools: {"tool": "balance", "account": NAME} and {"tool": "answer", "total": NUMBER}.'
    max_turns = 6

    def tasks(self, split):
        return [Task(f"{split}/{n:03d}", "sum", "Add up the balances of all accounts.") for n in range(100)]

    def open(self, task):
        rng = random.Random(task.id)
        return Accounts({f"acct{n}": rng.randrange(50) for n in range(self.options.accounts)})

    def reply_format(self, style):
        return "Reply with one tool call, as JSON."

    def parse(self, reply, style):
        try:
            return Action(json.dumps(json.loads(re.search(r"\{.*\}", reply, re.DOTALL)[0])), valid=True)
        except (TypeError, ValueError):
            return Action("null", valid=False)

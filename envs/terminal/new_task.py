"""`opid skills new-task`: SPARK's task construction. A model drafts a task, which is kept only once it is proven.

Beyond the paper, doing nothing must fail, and no expected answer is put where the agent can read it.
"""

import argparse
import contextlib
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt, PositiveInt, ValidationError

from opid import OpidError
from opid.cli import run
from opid.client import ChatClient, EndpointOptions, NoReply
from opid.config_file import read_overrides
from opid.reading import explain, read_record
from opid.run_folder import write_json
from opid.skills.analysis import json_objects, without_reasoning

from .blueprint import Blueprint, Critique, Issue, Request, render, rule_issues, template
from .bubblewrap import why_not_bubblewrap
from .episode import TerminalEnv
from .folder import TaskFolder
from .sandbox import BuildError, SandboxOptions, Stopped
from .suite import find_runner, open_task, runner_for


class Options(SandboxOptions, EndpointOptions):
    model: str | None = None
    """The endpoint's name for the model. It can be left out if the endpoint serves only one."""
    temperature: NonNegativeFloat = 0.2
    """Of the model's sampling."""
    max_tokens: PositiveInt = 16384
    """The longest reply."""
    repairs: NonNegativeInt = 3
    """How often a rejected blueprint is sent back."""


def prove(plan: Blueprint, folder: Path, options: Options) -> list[Issue]:
    """Render the task, and verify it twice in the sandbox: after the oracle, and after nothing."""
    try:
        render(plan, folder)
        task = TaskFolder(folder)
        if not options.network and (reason := why_not_bubblewrap(task)):  # a model may not choose what is downloaded
            raise OpidError(f"{reason}, but nothing can be downloaded")
        runner_for(task, options)
    except (OpidError, FileExistsError, NotADirectoryError, IsADirectoryError, UnicodeError) as error:
        return [Issue(area="structure", message=str(error).replace(str(folder), plan.task_id))]
    for area, play, must_pass in (("oracle", TerminalEnv.solve, True), ("verifier", TerminalEnv.finish, False)):
        with contextlib.closing(open_task(task, options)) as env:
            try:
                env.reset()
            except (BuildError, Stopped) as error:
                return [Issue(area="environment", message=str(error))]
            if (step := play(env)).success != must_pass:
                problem = "the oracle fails the verifier" if must_pass else "doing nothing passes the verifier"
                return [Issue(area=area, message=f"{problem}:\n{step.observation[:4000]}\n{env.log}".strip())]
    return []


class Author:
    def __init__(self, request: Request, out: Path, options: Options) -> None:
        self.request, self.out, self.options = request, out, options
        self.client = ChatClient(options, options.model, out / ".replies", "new-task", "the option model")
        self.settings = {"temperature": options.temperature, "max_tokens": options.max_tokens}

    async def ask[Model: BaseModel](self, model: type[Model], key: str, **slots: object) -> Model:
        """The reply's first JSON object with `key`. One that breaks the schema is sent back, at most twice."""
        slots |= {"request": self.request.model_dump_json(indent=1), "schema": json.dumps(model.model_json_schema())}
        messages = [template(model.__name__.lower()).render(**slots)]
        for _ in range(3):
            reply = await self.client.ask(messages, self.settings, lambda *_: None)
            values = next((one for one in json_objects(without_reasoning(reply, key)) if key in one), None)
            try:
                return model.model_validate(values)
            except ValidationError as error:
                problem = explain(error) if values else f"it holds no complete JSON object with `{key}`"
                messages += (reply, f"That cannot be used: {problem}. Give the whole JSON object again.")
        raise OpidError(f"the model gave no valid {model.__name__.lower()} in 3 tries: {problem}. Try a stronger one.")

    async def write(self) -> Path:
        await self.client.check(self.settings)
        previous, issues, skipped = "", list[Issue](), False
        for round in range(self.options.repairs + 1):
            slots = {"previous": previous, "issues": issues, "round": round, "network": self.options.network}
            plan = await self.ask(Blueprint, "task_id", **slots)
            previous, target = plan.model_dump_json(indent=1), self.out / plan.task_id
            if target.exists() or target.is_symlink():
                raise OpidError(f"{target} exists already. Choose another --out, or another task_name_hint.")
            critique = await self.ask(Critique, "issues", blueprint=previous)
            issues = rule_issues(plan, self.request) + critique.issues
            if _errors(issues) and not skipped and round < self.options.repairs:
                skipped = True  # once, a blocked draft goes straight to repair
            else:
                self.out.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(prefix=".draft-", dir=self.out) as scratch:
                    issues += prove(plan, draft := Path(scratch, plan.task_id), self.options)
                    if not _errors(issues):
                        record = {"request": self.request, "blueprint": plan, "critique": critique}
                        fields = {name: value.model_dump() for name, value in record.items()}
                        write_json(draft / "blueprint.json", {"model": self.client.model, "repairs": round} | fields)
                        return draft.rename(target)
            print(f"Draft {round + 1} is rejected.", *_errors(issues), sep="\n")
        raise OpidError(f"no draft was accepted. Raise the option repairs. The replies are in {self.client.cache}.")


def _errors(issues: list[Issue]) -> list[str]:
    return [f"  {issue.area}: {issue.message[:300]!r}" for issue in issues if issue.severity == "error"]


async def new_task(request: Request, out: Path, options: Options) -> Path:
    find_runner(options)  # before any reply is paid for
    author = Author(request, out, options)
    try:
        return await author.write()
    except NoReply as error:
        raise OpidError(
            f"{author.client.address} gave no reply: {error}. The same command goes on from here."
        ) from None
    finally:
        await author.client.close()


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="opid skills new-task", description="Have a model write a terminal task.")
    parser.add_argument("request", metavar="REQUEST", type=Path, help='a JSON file such as {"prompt": "..."}')
    parser.add_argument("overrides", nargs="*", metavar="key=value", help=f"of: {', '.join(Options.model_fields)}")
    parser.add_argument("--out", metavar="FOLDER", type=Path, default="tasks", help="of task folders (default tasks)")
    args = parser.parse_intermixed_args(argv)
    options = Options.parse(read_overrides(args.overrides))
    request = read_record(Request, args.request.expanduser())
    folder = run(new_task(request, args.out.expanduser().resolve(), options))
    print(f"The task is in {folder}. Its oracle passes, and doing nothing fails.")

"""`opid skills`: distil skills with SPARK and rank them, make a bank from a run's hindsight, or show a bank."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import orjson

from opid import cli
from opid.errors import OpidError
from opid.files import write_atomically
from opid.plugins import find
from opid.skills.build import build_bank
from opid.skills.published import find_bank


def build(args: argparse.Namespace) -> None:
    run = args.run.expanduser()
    out = (args.out or run / "skills.json").expanduser()
    if args.per_type < 1:
        raise OpidError("--per-type must be 1 or more")
    if out.exists():
        raise OpidError(f"{out} exists already. Remove it, or choose another --out.")
    bank = build_bank(run, args.per_type)
    write_atomically(out, orjson.dumps(bank, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
    skills = bank["task_specific_skills"]
    print(f"{sum(map(len, skills.values()))} skills for {len(skills)} task types. Use method.skills.path={out}")


def show(args: argparse.Namespace) -> None:
    bank = find_bank(args.bank)
    for name, skills in (("general", bank.general), ("mistakes", bank.mistakes), *bank.specific.items()):
        if skills:
            print(f"== {name} ({len(skills)})", *(skill.text for skill in skills), "", sep="\n")


def explore(args: argparse.Namespace) -> None:
    cli.main(["train", args.config, "method.name=spark", *args.overrides])


def score(args: argparse.Namespace) -> None:
    from opid.spark.runs import Features, rank, table

    runs = rank(folder := args.folder.expanduser())
    if not any(one.task for one in runs):
        raise OpidError(runs[0].reason)
    rows = [
        {"folder": str(one.folder), "task": one.task, "pdi": one.pdi, "reason": one.reason or None}
        | (one.features._asdict() if one.features else dict.fromkeys(Features._fields))
        for one in runs
    ]
    print(orjson.dumps(rows, option=orjson.OPT_INDENT_2).decode() if args.json else table(runs, folder))


def main(argv: Sequence[str]) -> None:
    if list(argv[:1]) == ["new-task"]:
        return find("command", "opid_envs.terminal.new_task:main")(argv[1:])
    parser = argparse.ArgumentParser(prog="opid skills", description="Make, score and inspect skills.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    command = commands.add_parser("explore", help="SPARK: retry tasks with a memo, and distil a skill from each pass")
    command.add_argument("config", metavar="CONFIG", help="a YAML file, a bundled config's name, or a run folder")
    command.add_argument("overrides", nargs="*", metavar="key=value", help="such as method.attempts=3")
    command.set_defaults(function=explore)
    command = commands.add_parser("score", help="rank explored tasks' skills by PDI")
    command.add_argument("folder", metavar="FOLDER", type=Path, help="the cohort: every attempts.json below it")
    command.add_argument("--json", action="store_true", help="print JSON in place of a table")
    command.set_defaults(function=score)
    commands.add_parser("new-task", help="have a model write a terminal task, and verify it")
    command = commands.add_parser("build", help="make a bank from the hindsight skills of a run's training episodes")
    command.add_argument("run", metavar="RUN", type=Path, help="a run folder")
    command.add_argument("--out", metavar="FILE", type=Path, help="by default, RUN/skills.json")
    command.add_argument("--per-type", metavar="N", type=int, default=5, help="skills per task type (default 5)")
    command.set_defaults(function=build)
    command = commands.add_parser("show", help="check a bank, and print its skills as a prompt would word them")
    command.add_argument("bank", metavar="BANK", help="a file, a folder, or a published bank such as skillrl/alfworld")
    command.set_defaults(function=show)
    args = parser.parse_args(argv)
    args.function(args)

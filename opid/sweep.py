"""`opid sweep`: trains every point of a grid that is not finished, and prints their table."""

import argparse
import itertools
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from opid.config import Config
from opid.config_file import load_config
from opid.errors import OpidError
from opid.run_folder import RunFolder
from opid.tables import read_tables, render

TRAIN = (sys.executable, "-m", "opid", "train")


class Run(NamedTuple):
    config: Config
    arguments: list[str]  # of `opid train`

    def finished(self) -> bool:
        out = self.config.out
        return RunFolder(out).finished and load_config(out).model_dump_json() == self.config.model_dump_json()


def plan(arguments: Sequence[str], out: Path) -> list[Run]:
    """A run for each config and each choice from `key=a,b`. All are checked before any starts."""
    sources, axes = [], dict[str, list[str]]()
    for argument in arguments:
        if found := re.fullmatch(r"([\w.]+)=(.*)", argument, re.DOTALL):
            axes[found[1]] = list(dict.fromkeys(axes.get(found[1], []) + _choices(found[2])))
        else:
            sources.append(argument)
    if not sources or "out" in axes:
        raise OpidError("name one or more configs, then the keys. The runs go into --out, so leave out `out=`.")
    seeds = {"seed": axes.pop("seed")} if "seed" in axes else {}
    axes, runs = seeds | axes, dict[Path, Run]()  # seeds outermost, so that a whole table exists early
    for values, source in itertools.product(itertools.product(*axes.values()), dict.fromkeys(sources)):
        overrides = [f"{key}={value}" for key, value in zip(axes, values)]
        config = load_config(source, overrides)
        # These four are always in the name, so that a grid that grows along them finds its earlier runs.
        named = {"env.name": config.env.name, "model.name": config.model.name, "method.name": config.method.name}
        varied = [f"{k}_{v}" for k, v in zip(axes, values) if len(axes[k]) > 1 and k not in (*named, "seed")]
        words = [Path(source).stem, *(name.rpartition(":")[2] for name in named.values()), *varied]
        name = "-".join(re.sub(r"[^\w.-]+", "_", word)[-48:].strip("._") for word in dict.fromkeys(words))
        config.out = folder = out.expanduser().absolute() / f"{name}-seed{config.seed}"
        if folder in runs:
            twins = " and ".join(map(shlex.join, (runs[folder].arguments[:-1], [source, *overrides])))
            raise OpidError(f"{twins} would share {folder}. Sweep them into different --out folders.")
        RunFolder(folder).check(config)
        runs[folder] = Run(config, [source, *overrides, f"out={folder}"])
    return list(runs.values())


def _choices(text: str) -> list[str]:
    """Split at the commas outside brackets, so that `[a,b]` is one list."""
    choices, depth = [""], 0
    for letter in text:
        depth += (letter in "[{") - (letter in "]}")
        if letter == "," and not depth:
            choices.append("")
        else:
            choices[-1] += letter
    return [choice.strip() for choice in choices]


def train_all(runs: Sequence[Run], jobs: int = 1, launcher: Sequence[str] = TRAIN) -> list[Run]:
    """Train the unfinished runs, `jobs` at a time, and return those that failed. One failure stops no other run."""
    waiting, active, failed = [run for run in runs if not run.finished()], dict[subprocess.Popen[bytes], Run](), []
    print(f"{len(runs)} runs, {len(runs) - len(waiting)} of them finished before", file=sys.stderr)
    threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // jobs))} if jobs > 1 else {}
    try:
        while waiting or active:
            while waiting and len(active) < jobs:
                run = waiting.pop(0)
                run.config.out.parent.mkdir(parents=True, exist_ok=True)
                print(f"training, with its output in {run.config.out}.log", file=sys.stderr)
                with open(f"{run.config.out}.log", "ab") as log:
                    command, env = [*launcher, *run.arguments], threads | dict(os.environ)
                    active[subprocess.Popen(command, stdout=log, stderr=log, env=env)] = run
            time.sleep(0.1)
            for process in [process for process in active if process.poll() is not None]:
                run = active.pop(process)
                if process.returncode:
                    failed.append(run)
                    tail = Path(f"{run.config.out}.log").read_text("utf-8", "replace").splitlines()[-3:]
                    print(f"{run.config.out} failed:", *tail, sep="\n  ", file=sys.stderr)
    finally:  # an interrupted run saves its last iteration
        for process in active:
            process.terminate()
        for process in active:
            process.wait()
    return failed


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="opid sweep", description="Train over a grid, and print its table.")
    parser.add_argument("grid", nargs="+", metavar="CONFIG|key=a,b", help="such as demo method.name=grpo,opid seed=0,1")
    parser.add_argument("--out", type=Path, default=Path("runs/sweep"), help="the folder of the runs (runs/sweep)")
    parser.add_argument("--jobs", type=int, default=1, choices=range(1, 257), metavar="N", help="runs at a time")
    parser.add_argument("--launcher", type=shlex.split, default=TRAIN, metavar="COMMAND", help="replaces `opid train`")
    parser.add_argument("--print", action="store_true", help="print the unfinished runs' commands, and start none")
    parser.add_argument("--baseline", metavar="ROW", help="the table's row to take differences from; by default GRPO")
    args = parser.parse_intermixed_args(argv)
    runs = plan(args.grid, args.out)
    if args.print:
        commands = (shlex.join([*args.launcher, *run.arguments]) for run in runs if not run.finished())
        return print(*(f"{command}\n" for command in commands), sep="", end="")
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        failed = train_all(runs, args.jobs, args.launcher)
    finally:
        signal.signal(signal.SIGTERM, previous)
    if evaluated := [run.config.out for run in runs if run not in failed and any(run.config.out.glob("eval/*.json"))]:
        print(render(read_tables(evaluated, args.baseline)))
    if failed:
        raise OpidError(f"{len(failed)} of {len(runs)} runs failed. The same command tries those again.")

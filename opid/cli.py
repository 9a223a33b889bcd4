"""The `opid` command. Heavy imports wait inside the commands, so that help and config errors come at once."""

import argparse
import asyncio
import contextlib
import errno
import os
import signal
import sys
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any

from opid.config import Config
from opid.config_file import is_run, load_config, read_overrides, resolve_config, typed_keys, write_config
from opid.driver import Driver
from opid.errors import OpidError
from opid.heap import collect_rarely
from opid.ignored import ignored_settings
from opid.plugins import BUILT_IN, Choice, find
from opid.results import describe
from opid.run_folder import RunFolder


def run[T](work: Coroutine[Any, Any, T]) -> T:
    """SIGTERM acts like Ctrl-C: it asks the task to stop, which never cuts an optimiser step or a save short."""

    async def cancellable() -> T:
        task = asyncio.current_task()
        assert task

        def stop(*_: object) -> None:
            if not task.cancelling():  # a scheduler and a launcher may each send one
                task.cancel()
                task.get_loop().call_soon_threadsafe(lambda: None)  # wakes the loop

        signal.signal(signal.SIGTERM, stop)
        return await work

    previous = signal.getsignal(signal.SIGTERM)
    try:
        return asyncio.run(cancellable())
    finally:
        signal.signal(signal.SIGTERM, previous)


def say(text: str, aside: bool = False) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text, file=sys.stderr if aside else sys.stdout)


def driver_of(config: Config) -> Driver | None:
    method, options = config.method.resolve("method")
    return method(options, config) if issubclass(method, Driver) else None


def train_command(args: argparse.Namespace) -> None:
    config = load_config(args.config, [*args.preset, *args.overrides])
    for sentence in ignored_settings(config, typed_keys(args.config, args.overrides)):
        say(f"opid: {sentence}", aside=True)
    if args.dry_run:
        from opid.dry_run import describe_cost

        write_config(config, sys.stdout)
        return print(describe_cost(config, args.gpus))
    if driver := driver_of(config):
        say(run(driver.train()))
    else:
        from opid.loop import train

        before, after = run(train(config))
        for split in before | after:
            for label, results in (("before", before), ("after", after)):
                if split in results:
                    say(f"{split}, {label + ':':7} {describe(results[split])}")
        say(f"The run is in {config.out}")
    RunFolder(config.out).finish()


def evaluate_command(args: argparse.Namespace) -> None:
    config = load_config(args.config, args.overrides)
    source = Path(args.config).expanduser()
    trained = source if is_run(source) else None
    if driver := driver_of(config):
        return say(run(driver.evaluate(trained)))
    from opid.evaluation import evaluate

    for split, result in run(evaluate(config, trained)).items():
        say(f"{split}: {describe(result)}")
        for name, figures in result["types"].items():
            say(f"  {name:32} {figures['success']:6.1%} of {figures['n']}")
    say(f"The results are in {config.out / 'eval'}")


def play_command(args: argparse.Namespace) -> None:
    from opid.play import play

    if only_env := args.config in BUILT_IN["env"] or (":" in args.config and not Path(args.config).exists()):
        config = resolve_config({"env": {"name": args.config}, "model": {"name": "none"}}, args.overrides, "play")
    else:
        config = load_config(args.config, args.overrides)
    with contextlib.suppress(EOFError):
        episode = run(play(config, args.task, with_model=not only_env and config.engine.name != "openai"))
        outcome = episode.fault or ("Success" if episode.success else "Failure")
        print(episode.final_observation)
        print(f"{outcome} after {len(episode.turns)} turns, return {episode.total_reward:g}")


def data_command(args: argparse.Namespace) -> None:
    source = args.source and Path(args.source).expanduser()
    if source and not source.exists():
        raise OpidError(f"--from {source} does not exist")
    data, options = Choice.parse(read_overrides(args.overrides) | {"name": args.name}).resolve("data", "env")
    print(f"The data is in {data.install(source, options)}")


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="opid", description="Teach multi-turn LLM agents from their own hindsight.")
    commands = top.add_subparsers(required=True, metavar="COMMAND")
    for name, function, preset, summary in (
        ("train", train_command, [], "train, or resume a run"),
        ("sft", train_command, ["method.name=sft"], "warm-start a model on scripted play, or on a run's successes"),
        ("evaluate", evaluate_command, [], "score a run's model, or a config's untrained one"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("config", metavar="CONFIG", help="a YAML file, a bundled config's name, or a run folder")
        command.add_argument("overrides", nargs="*", metavar="key=value", help="such as rollout.tasks=4")
        command.set_defaults(function=function, preset=preset)
        if function is train_command:
            command.add_argument("--dry-run", action="store_true", help="print the config and what the run would cost")
            command.add_argument(
                "--gpus", type=int, default=1, choices=range(1, 4097), metavar="N", help="for --dry-run"
            )

    play = commands.add_parser("play", help="play an episode yourself, and see the exact prompt")
    play.add_argument("config", metavar="CONFIG|ENV", help="a config, or just an environment's name")
    play.add_argument("overrides", nargs="*", metavar="key=value")
    play.add_argument("--task", metavar="ID", help="by default, the first training task")
    play.set_defaults(function=play_command)

    data = commands.add_parser("data", help="download or import an environment's data")
    data.add_argument("name", metavar="NAME", help="such as alfworld")
    data.add_argument("overrides", nargs="*", metavar="key=value", help="the environment's options")
    data.add_argument("--from", dest="source", metavar="PATH", help="a local archive or folder, in place of a download")
    data.set_defaults(function=data_command)

    commands.add_parser("table", help="the papers' tables from finished runs; also: opid evaluate --table")
    commands.add_parser("report", help="one HTML page of curves and episodes")
    commands.add_parser("sweep", help="train over a grid of keys and seeds")
    commands.add_parser("skills", help="make, score and inspect skills")
    commands.add_parser("retriever", help="serve a search index over HTTP")
    return top


def main(argv: Sequence[str] | None = None) -> None:
    if argv is None:  # the process is ours
        argv = sys.argv[1:]
        collect_rarely()
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    if list(argv[:1]) == ["evaluate"] and "--table" in argv:
        argv = ["table", *(argument for argument in argv[1:] if argument != "--table")]
    try:
        if argv and argv[0] in BUILT_IN["command"]:
            find("command", argv[0])(argv[1:])
        else:
            args, rest = parser().parse_known_args(argv)
            args.overrides += rest  # argparse stops collecting them at the first flag
            args.function(args)
    except Exception as error:
        # By its words, because safetensors and tokenizers raise errors of their own.
        if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
            sys.exit(f"opid: the disk is full ({error}). All that was saved is whole: make room, and run it again.")
        if "determine home directory" in str(error):  # pathlib's, for any path
            sys.exit("opid: a path starts with ~NAME, and there is no such user. For your own home, write ~/NAME.")
        if not isinstance(error, OpidError | OSError):
            raise
        sys.exit(f"opid: {error}")
    except (KeyboardInterrupt, asyncio.CancelledError):
        sys.exit("opid: interrupted. The same command goes on from the last checkpoint.")

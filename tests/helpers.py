"""What many tests need: running the command, reading a run, and reading the reference vectors."""

import asyncio
import json
import lzma
import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import opid
from opid.cli import main
from opid.config_file import load_config
from opid.loop import Trainer
from opid.plugins import BUILT_IN
from opid.schedule import TaskSchedule
from opid.suite import open_suite

RL_METHODS = set(BUILT_IN["method"]) - {"sft", "retroformer", "spark"}


def train(*arguments):
    main(["train", *map(str, arguments)])


def refusal(*arguments):
    """The message that a command stops with."""
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return str(stop.value.code)


def metrics(run, timings=False):
    lines = [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]
    timed = ("time/", "analyzer/wait", "analyzer/seconds")
    return [{name: value for name, value in line.items() if timings or not name.startswith(timed)} for line in lines]


def undocumented(run):
    """The run's metrics that the manual never names. In a table of one family, it leaves out the family's name."""
    manual = "".join(page.read_text() for page in Path("docs").rglob("*.md"))
    names = {name for line in metrics(run, timings=True) for name in line if not name.startswith("loss/")}
    short = {name: re.sub(r"^analyzer/|^(time|validation)(?=/)", "", name) for name in names}
    return [name for name in names if f"`{name}`" not in manual and f"`{short[name]}`" not in manual]


def weights(run):
    return torch.cat(
        [tensor.flatten() for _, tensor in sorted(load_file(Path(run) / "model/model.safetensors").items())]
    )


def trainer(source, *overrides):
    config = load_config(source, overrides)
    suite = open_suite(config.env)
    method, options = config.method.resolve("method")
    return Trainer(config, method(options, config, suite), TaskSchedule(suite, config), None)


def iterate(trainer, step=1):
    return asyncio.run(trainer.iterate(step))


def real_suite(name, **options):
    try:
        return opid.load_suite(name, **options)
    except opid.OpidError as error:
        pytest.skip(str(error))


def vector_file(name):
    """From $OPID_VECTORS if it is there, else the repository's copy, else None."""
    for folder in filter(None, (os.environ.get("OPID_VECTORS"), Path(__file__).parent / "vectors")):
        if (path := Path(folder) / name).exists():
            return json.loads(lzma.decompress(path.read_bytes()) if name.endswith(".xz") else path.read_bytes())
    return None


def vector_cases(name, *ops):
    """One pytest parameter per case of these ops, with its input and the file's tolerance filled in."""
    file = vector_file(name)
    cases = [case for case in file["cases"] if case["op"] in ops]
    filled = [case | {"input": file["inputs"][case["input"]], "tolerance": file["tolerance"]} for case in cases]
    return [pytest.param(case, id=case["name"]) for case in filled]


def flat(nested):
    return [leaf for item in nested for leaf in flat(item)] if isinstance(nested, list) else [nested]


def column(case, name):
    """A field of every turn of a case's input, end to end."""
    return torch.tensor(flat([turn[name] for one in case["input"] for turn in one["turns"]]), dtype=torch.float64)


def assert_matches(got, case, name):
    expected = torch.tensor(flat(case["expected"][name]), dtype=torch.float64)
    tolerance = case["tolerance"]
    torch.testing.assert_close(got.detach().double().flatten(), expected, atol=tolerance["abs"], rtol=tolerance["rel"])

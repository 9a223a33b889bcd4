"""The native ALFWorld engine on the real games: python benchmarks/alfworld.py"""

import random
import statistics
import time
import tracemalloc

import opid


def play(env, rng, durations):
    """Thirty commands drawn by verb, since a uniform draw is nearly all `go to`."""
    step = env.reset()
    for _ in range(30):
        verb = rng.choice(sorted({command.split()[0] for command in step.commands}))
        command = rng.choice([command for command in step.commands if command.startswith(verb)])
        start = time.perf_counter()
        step = env.step(command)
        durations.append(time.perf_counter() - start)
        if step.done:
            break
    return env


def report(name, durations):
    slow = statistics.quantiles(durations, n=100)[-1]
    print(f"{name}: mean {statistics.fmean(durations) * 1e3:.3f} ms, 99th percentile {slow * 1e3:.3f} ms")


suite, rng = opid.load_suite("alfworld"), random.Random(0)
tasks = [task for split in suite.splits for task in suite.tasks(split)]
loads, steps = [], []
for task in tasks:
    start = time.perf_counter()
    env = suite.open(task)
    loads.append(time.perf_counter() - start)
    play(env, rng, steps)
report(f"load and reset, {len(loads):,} games", loads)
report(f"step, {len(steps):,} steps", steps)

tracemalloc.start()
live = [play(suite.open(task), rng, []) for task in rng.sample(tasks, 128)]
print(f"128 live episodes of 128 different games: {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB at the peak")

"""WebShop's start-up, step time and memory. Needs `opid data webshop`.

    python benchmarks/webshop.py                    the real 1,000 products
    python benchmarks/webshop.py --synthetic DIR    also 1.18M products remixed from those, built once under DIR

Building takes minutes and 6 GB of disk; each of its two stages is skipped once it is done.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean, quantiles

HUMAN_GOALS = 12_087


def generate(folder, count):
    """Listings in the published format. Each takes its parts from several real ones, so words are as common as in the
    real set and a query touches as large a share of the products. Made-up brands and codes grow the vocabulary."""
    import orjson

    import opid

    suite, rng = opid.load_suite("webshop"), random.Random(0)
    real = [suite.catalogue.product(number) for number in range(len(suite.catalogue))]
    options = [{name: [{"value": v} for v in values] for name, values in one.options.items()} for one in real]
    goal_of = {goal.product: goal for goal in suite.goals}
    mined, nouns, written = {}, {}, {}
    with (folder / "items_shuffle.json").open("wb") as file:
        for number in range(count):
            kind, asin = rng.randrange(len(real)), f"B{rng.getrandbits(8):02X}{number:07d}"
            base, brand = real[kind], f"brand{rng.randrange(count // 10 + 1)}"
            listing = {
                "asin": asin,
                "name": f"{brand} {base.title} {rng.getrandbits(20):x}",
                "full_description": rng.choice(real).description,
                "small_description": rng.choice(real).bullets,
                "pricing": base.label,
                "customization_options": options[kind],
                "query": base.query,
                "product_category": " \u203a ".join(base.categories),
            }
            file.write((b",\n" if number else b"[") + orjson.dumps(listing))
            mined[asin], nouns[asin] = {"attributes": base.attributes}, base.nouns
            if (goal := goal_of.get(kind)) and len(written) < HUMAN_GOALS:
                wish = {"instruction": goal.text.partition(", and price")[0], "instruction_attributes": goal.attributes}
                written[asin] = [wish | {"instruction_options": [value for _, value in goal.options]}]
        file.write(b"]")
    for name, table in {"items_ins_v2": mined, "title_nouns": nouns, "items_human_ins": written}.items():
        (folder / f"{name}.json").write_bytes(orjson.dumps(table))


def build(root, count):
    from opid.files import staged

    if (root / "webshop" / "full").exists():
        return
    if not (source := root / "source").exists():
        with staged(source) as folder:
            generate(folder, count)
    start = time.perf_counter()
    run(root, "-c", "from opid.cli import main; main()", "data", "webshop", "catalogue=full", "--from", source)
    print(f"import and index: {time.perf_counter() - start:.0f} s")
    shutil.rmtree(source)


def run(root, *arguments):
    subprocess.run([sys.executable, *arguments], env=os.environ | {"OPID_DATA": str(root)}, check=True)


def shopper(task, rng):
    """Searches for the whole goal text, which is the dearest query, then looks at a hit, picks options and buys."""
    step = yield f"search[{task.text}]"
    step = yield rng.choice(step.commands[2:] or step.commands)
    options = step.commands[6:]
    yield "click[features]"
    yield "click[< prev]"
    for option in rng.sample(options, min(2, len(options))):  # noqa: UP028 (a list cannot be sent to)
        yield option
    yield "click[buy now]"


def measure(catalogue, rounds, clock):
    """In a fresh process, so that start-up includes the imports and memory is the shop's alone."""
    start = clock()
    import opid

    suite = opid.load_suite("webshop", catalogue=catalogue)
    tasks = suite.tasks("train")
    suite.open(tasks[0]).step("search[first]")
    startup = clock() - start

    rng, steps, searches = random.Random(0), [], []
    for _ in range(rounds):
        opened = [(suite.open(task), shopper(task, rng), None) for task in rng.sample(tasks, min(256, len(tasks)))]
        live = opened  # `opened` keeps all 256 until memory is read
        while live:
            playing, live = live, []
            for env, player, step in playing:
                action = player.send(step)
                suite.catalogue.search.cache_clear()
                start = clock()
                step = env.step(action)
                steps.append(1000 * (clock() - start))
                searches += steps[-1:] * action.startswith("search")
                live += [(env, player, step)] * (action != "click[buy now]")
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    private, shared = (int(status[name].split()[0]) / 1024 for name in ("RssAnon", "RssFile"))
    print(f"{len(suite.catalogue):,} products, {len(suite.goals):,} goals, {len(steps):,} steps")
    print(f"  start-up: {startup:.2f} s")
    print(f"  step: {fmean(steps):.3f} ms on average")
    print(f"  search: {fmean(searches):.2f} ms on average, {quantiles(searches, n=100)[-1]:.2f} ms at the 99th centile")
    print(f"  256 live episodes: {private:.0f} MB private, and {shared:.0f} MB of mapped files that ranks share")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--synthetic", type=Path, metavar="DIR", help="where the synthetic catalogue is kept")
    parser.add_argument("--products", type=int, default=1_181_436, help="its size, when it is first built")
    parser.add_argument("--cpu", action="store_true", help="count CPU time, not wall time: for a busy machine")
    parser.add_argument("--catalogue", choices=["small", "full"], help="measure only this one, from the data root")
    args = parser.parse_args()
    clock = time.process_time if args.cpu else time.perf_counter
    if args.catalogue:
        measure(args.catalogue, 8 if args.catalogue == "small" else 2, clock)
    else:
        measure("small", 8, clock)
        if args.synthetic:
            build(args.synthetic, args.products)
            run(args.synthetic, __file__, "--catalogue", "full", *["--cpu"] * args.cpu)

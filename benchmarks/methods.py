"""Success on `household`'s held-out tasks before and after training with each method, on its defaults.

python benchmarks/methods.py [NAME ...] [--steps 25] [--split test] [--set key=value ...]

Each run is `python train.py demo method.name=NAME`, so `opid` keeps the demo's settings. Finished runs are only read,
and an interrupted one resumes.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

METHODS = ["grpo", "opid", "agentopsd", "skill05", "ppo", "gigpo", "rloo"]
METHODS += ["rlsd", "sdar", "skill_sd", "grpo_opsd", "skill_grpo", "opsd"]


def results(run: Path, split: str, steps: int) -> list[tuple[dict, dict]]:
    """Before and after, for each view that the method is evaluated under. Empty until the run has finished."""
    pairs = []
    for before in sorted((run / "eval").glob(f"{split}.*untrained.json"), reverse=True):
        after = before.with_name(before.name.replace(".untrained", ""))
        if not after.exists() or json.loads(after.read_bytes())["settings"]["step"] != steps:
            return []
        pairs.append((json.loads(before.read_bytes()), json.loads(after.read_bytes())))
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=METHODS, metavar="NAME")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--split", default="test")
    parser.add_argument("--out", type=Path, default=Path("runs/methods"))
    parser.add_argument(
        "--set", nargs="*", default=[], metavar="key=value", help="overrides; give them their own --out"
    )
    args = parser.parse_args()

    print("| method | skills in the prompt | before | after | 95% interval | tasks |\n|---|---|---|---|---|---|")
    for name in args.names:
        run = args.out / name
        if not results(run, args.split, args.steps):
            settings = [f"method.name={name}", f"steps={args.steps}", f"eval.splits={args.split}", "eval.every=0"]
            command = [
                sys.executable,
                Path(__file__).parents[1] / "train.py",
                "demo",
                *settings,
                f"out={run}",
                *args.set,
            ]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        for before, after in results(run, args.split, args.steps):
            low, high = after["interval"]
            figures = f"{before['success']:.1%} | {after['success']:.1%} | {low:.1%} to {high:.1%} | {after['n']}"
            print(f"| `{name}` | {'yes' if after['settings']['view'] else 'no'} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

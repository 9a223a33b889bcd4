"""Makes a bank from the hindsight skills that a run has saved."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from opid.config_file import is_run, saved_config
from opid.episodes import load_groups, saved_episodes
from opid.errors import OpidError
from opid.plugins import BUILT_IN, find
from opid.suite import Suite


def build_bank(run: Path, per_type: int) -> dict[str, Any]:
    """Each task type's episode skills, ranked by the successes and then the episodes that they were written for.

    A run saves only the episodes that it trained on, so no evaluation can reach the bank.
    """
    if not is_run(run):
        raise OpidError(f"{run} is not a run folder")
    config = saved_config(run)
    split = config.rollout.split
    suite = find("env", config.env.name) if config.env.name in BUILT_IN["env"] else Suite  # a run's code is never run
    evaluated = [path.name.partition(".")[0] for path in run.glob("eval/*.json")]
    if split in (*suite.eval_splits, *config.eval.splits, *evaluated):
        raise OpidError(f"{run} trained on {split}, which is an evaluation split. Its skills would leak the answers.")
    wins: dict[str, Counter[str]] = defaultdict(Counter)
    uses: dict[str, Counter[str]] = defaultdict(Counter)
    for path in reversed(saved_episodes(run).values()):  # a tie goes to the newer skill
        for episode in (episode for group in load_groups(path) for episode in group.episodes):
            skill = episode.analysis.episode_skill.strip() if episode.analysis else ""
            if skill and episode.task.type not in config.rollout.held_out_types:
                wins[episode.task.type][skill] += episode.success
                uses[episode.task.type][skill] += 1
    if not uses:
        raise OpidError(
            f"{run} has no saved hindsight skills. They come from a run whose method.skills is llm, self or rules, "
            "with save.episodes_every above 0."
        )

    def best(name: str) -> list[dict[str, Any]]:
        ranked = sorted(uses[name], key=lambda skill: (-wins[name][skill], -uses[name][skill]))[:per_type]
        return [
            {"skill_id": f"{name}_{place}", "principle": s, "successes": wins[name][s], "episodes": uses[name][s]}
            for place, s in enumerate(ranked, 1)
        ]

    metadata = {"source": f"hindsight from the run {run.absolute().name}", "env": config.env.name, "split": split}
    return {"task_specific_skills": {name: best(name) for name in sorted(uses)}, "metadata": metadata}

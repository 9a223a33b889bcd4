"""The online proxy: whether a task's memos have stopped following its attempts. It is not PDI, and sees no skill."""

from collections.abc import Sequence
from typing import Any

from opid.skills.grounding import psi
from opid.spark import text
from opid.spark.options import ProxyOptions
from opid.spark.runs import Attempt
from opid.spark.text import FACTS, FAILED, STRATEGY, checks, section

TIE = 1e-9  # step 1 often lands exactly on the default threshold, where rounding must not decide


def _features(memos: Sequence[str], attempts: Sequence[Attempt], k: int, by_overlap: bool) -> tuple[float, ...]:
    grounding, alike = (text.coverage, text.jaccard) if by_overlap else (psi, psi)
    facts = section(memos[k], FACTS)
    execution = grounding(attempts[k].agent_commands, facts) if facts else 0.0
    if not k or not (previous := memos[k - 1]):
        return execution, 0.0, 0.0
    summaries = attempts[k - 1].test_summary, attempts[k].test_summary
    failed = (set(checks(summary, FAILED)) for summary in summaries)
    failures = text.overlap(*failed) if by_overlap else text.failure_psi(*summaries)
    plan = alike(section(previous, STRATEGY), section(memos[k], STRATEGY))
    return execution, plan, (alike(section(previous, FACTS), facts) + failures) / 2


def proxy_history(memos: Sequence[str], attempts: Sequence[Attempt], options: ProxyOptions) -> list[dict[str, Any]]:
    """One record per memo, where memo k was written after attempt k."""
    features = [_features(memos, attempts, k, options.measure == "token_overlap") for k in range(len(memos))]
    history: list[dict[str, Any]] = []
    for k, (execution, plan, ossification) in enumerate(features):
        raw = text.combined_z(features[options.skip_first : k + 1])[-1] if k else execution
        weight = min(1.0, k / options.warmup) if options.warmup else 1.0
        triggered = options.mode != "off" and k > 0 and weight * raw < options.threshold - TIE
        history.append(
            {"step": k, "proxy_exec": execution, "proxy_plan": plan, "proxy_oss": ossification, "raw_pdi": raw}
            | {"weight": weight, "weighted_pdi": weight * raw, "triggered": triggered}
            | {"level": ("strong" if history[-1]["triggered"] else "soft") if triggered else None}
        )
    return history

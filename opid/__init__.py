"""Teach multi-turn LLM agents from their own hindsight."""

from opid.errors import OpidError
from opid.records import Action, Analysis, Episode, Group, Skills, Step, Task, Turn
from opid.section import Section
from opid.suite import Suite, load_suite

__all__ = [
    "Action",
    "Analysis",
    "Episode",
    "Group",
    "OpidError",
    "Section",
    "Skills",
    "Step",
    "Suite",
    "Task",
    "Turn",
    "load_suite",
]

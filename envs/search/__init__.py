"""Question answering with a retriever, in the setting of Search-R1 and verl-agent."""

from .suite import Search

__all__ = ["Search"]

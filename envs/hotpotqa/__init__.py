"""HotpotQA with Search, Lookup and Finish, as in ReAct, Reflexion and Retroformer, but offline."""

from .suite import HotpotQA

__all__ = ["HotpotQA"]

"""Generated games for the ALFWorld engine: the same six task types, with nothing to download."""

from .suite import Household

__all__ = ["Household"]

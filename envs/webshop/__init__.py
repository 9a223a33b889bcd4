"""WebShop (Yao et al. 2022) in text mode, with the original's pages, goals, rankings and rewards."""

from .suite import WebShop

__all__ = ["WebShop"]

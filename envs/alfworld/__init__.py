"""ALFWorld in text mode, on a native engine that matches the official one byte for byte."""

from .suite import ALFWorld

__all__ = ["ALFWorld"]

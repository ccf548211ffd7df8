"""Both papers' analyses of trained runs, as pictures on one page."""

from iterqa_fast.analysis.study import analyze

__all__ = ["analyze"]

"""Training, run folders, and answering with a trained run."""

from iterqa_fast.training.reader import Answer, Reader, load

__all__ = ["Answer", "Reader", "load"]

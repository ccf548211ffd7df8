class UnsupportedError(NotImplementedError):
    """The PTX uses something that the interpreter lacks, and that must be added to it."""


class KernelError(AssertionError):
    """The kernel did something that is wrong on a GPU."""


class RaceError(KernelError):
    """What the kernel computes depends on which warp runs first."""

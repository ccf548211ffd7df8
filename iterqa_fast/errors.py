"""The error that the command line prints as one message, without a traceback."""


class InputError(ValueError):
    """A file, a text or a setting that the user has to correct. The message says how."""


class LimitError(InputError):
    """Input is past a stated limit of size."""


class CoverageWarning(UserWarning):
    """A reader's word vectors know too few of a text's words for its answers to be trusted."""

"""Takes two needless costs out of Triton's interpreter. Neither changes what a kernel computes."""

import contextlib
import dataclasses
from unittest import mock


@contextlib.contextmanager
def quickened():
    from triton.runtime import interpreter

    patch_language, run_grid = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()

    def patch_once_per_module(function):
        """The interpreter redefines the whole language at every call of a helper."""
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    def run_afresh(*args, **options):
        patched.clear()
        return run_grid(*args, **options)

    # It also works out whether each integer operation overflows, then drops the answer.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    with (
        mock.patch.object(interpreter, "_patch_lang", patch_once_per_module),
        mock.patch.object(interpreter.GridExecutor, "__call__", run_afresh),
        mock.patch.object(builder, "options", options),
    ):
        yield

"""The op tests once more, on nvcc's PTX: every access is checked at all their edges and options."""

import pytest

from iterqa_kernels.cuda import recurrence
from tests.cuda import test_rows
from tests.ops import test_attention, test_match_lstm, test_recurrence
from tests.targets import Target

from . import interpreter, on_cuda

pytestmark = [pytest.mark.ptx, pytest.mark.slow]

# cases.py goes through the sizes, and the interpreter keeps a record for every byte of a buffer.
_TOO_LARGE = ("sizes", "long", "past_32_bits")


@pytest.fixture(autouse=True)
def target():
    with on_cuda.launching("sm_90", interpreter.run):
        yield Target("ptx", "cuda", "cpu")


def _tests_of(module):
    tests = {
        name: staticmethod(test)
        for name, test in vars(module).items()
        if name.startswith("test_") and callable(test)
        if not any(word in name for word in _TOO_LARGE)
    }
    return type("Tests", (), tests)


TestRecurrence = _tests_of(test_recurrence)
TestAttention = _tests_of(test_attention)
TestMatchLstm = _tests_of(test_match_lstm)
TestRows = _tests_of(test_rows)


class TestWideRecurrence(TestRecurrence):
    @pytest.fixture(autouse=True)
    def _every_layer_is_wide(self, monkeypatch):
        monkeypatch.setattr(recurrence, "is_wide", lambda *sizes: True)

import pytest

from tests import emulator


@pytest.fixture
def gpu():
    """An emulated H100, on which the "cuda" back end takes CPU tensors."""
    with emulator.activate() as emulated:
        yield emulated

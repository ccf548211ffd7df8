"""The kernels' results do not depend on which thread runs first.

tests/ptx finds the races between warps and between blocks, but not those between a warp's lanes.
"""

import pytest

from tests import emulator
from tests.cuda.cases import OPS, assert_same_bits, case, step

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize("op", OPS)
def test_both_orders_give_the_same_bits(op):
    function, inputs = case(op)
    results = []
    for reverse in (False, True):
        with emulator.activate(reverse=reverse):
            results.append(step("cuda", op, function, inputs))
    assert_same_bits(*results)

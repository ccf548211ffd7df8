"""Groups a plan's instructions into stages: loops over one domain, with a barrier after each.

Within a stage, values pass from one instruction to the next in registers. Whatever is read in
another shape, at an offset or after a reduction goes through memory, and waits for a later stage.
"""

from collections import defaultdict
from typing import NamedTuple

from ..scan.operations import OPERATIONS, Shapes
from ..scan.plan import Buffer, Instruction, Place, Plan

Stage = list[Instruction]


class _Access(NamedTuple):
    place: Place
    stage: int
    writes: bool
    is_in_registers: bool  # for the rest of its stage


def reduced_axis(instruction: Instruction) -> int | None:
    if instruction.name == "linear":
        return 0
    if OPERATIONS[instruction.name].shapes is Shapes.REDUCTION:
        return 0 if instruction.target.steps[1] else 1
    return None


def _overlap(a: Place, b: Place) -> bool:
    return a.offset < b.offset + b.size and b.offset < a.offset + a.size


def _fits(instruction: Instruction, stage: Stage) -> bool:
    """The inner loop is over the reduced axis. A product takes too many registers to share one."""
    axes = {reduced_axis(x) for x in (instruction, *stage)} - {None}
    is_product = "linear" in (instruction.name, stage[0].name)
    return instruction.domain == stage[0].domain and len(axes) < 2 and not is_product


def stages(plan: Plan) -> list[Stage]:
    """Each instruction joins the first stage that it can."""
    found: list[Stage] = []
    accesses: defaultdict[Buffer, list[_Access]] = defaultdict(list)
    for instruction in plan.instructions:
        target, earliest = instruction.target, 0
        for place in instruction.operands:
            for other in accesses[place.buffer]:
                if other.writes and _overlap(place, other.place):
                    is_at_hand = other.is_in_registers and other.place == place
                    earliest = max(earliest, other.stage + (not is_at_hand))
        for other in accesses[target.buffer]:
            if _overlap(target, other.place):
                earliest = max(earliest, other.stage + 1)
        fitting = (k for k in range(earliest, len(found)) if _fits(instruction, found[k]))
        if (stage := next(fitting, len(found))) == len(found):
            found.append([])
        found[stage].append(instruction)
        for place in instruction.operands:
            accesses[place.buffer].append(_Access(place, stage, False, False))
        is_pointwise = reduced_axis(instruction) is None
        accesses[target.buffer].append(_Access(target, stage, True, is_pointwise))
    return found


def loaded(stage: Stage) -> list[Place]:
    """The operands that a stage takes from memory."""
    targets, found = set(), []
    for instruction in stage:
        found += [place for place in instruction.operands if place not in targets]
        targets.add(instruction.target)
    return found

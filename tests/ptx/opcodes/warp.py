"""What the 32 lanes of a warp do together. The scheduler brings only whole warps here."""

import numpy as np

from ..errors import UnsupportedError
from ..formats import decode
from ..threads import LANES, listed
from .table import opcode


def _require_all_lanes(threads, members):
    if (threads.read(members, "s32") != -1).any():
        raise UnsupportedError("a member mask must name all the lanes")


@opcode("bar", "warp sync", joins_warp=True)
def synchronize(threads, _, members):
    _require_all_lanes(threads, members)


@opcode("shfl", "sync bfly idx", joins_warp=True)
def shuffle(threads, instruction, targets, source, selector, bounds, members):
    """`bounds` has the last lane of a segment, and above it the bits that tell segments apart."""
    _require_all_lanes(threads, members)
    lane = threads.active % LANES
    selector, bounds = threads.read(selector, "b32") % LANES, threads.read(bounds, "b32")
    segment = (bounds >> 8) % LANES
    if "bfly" in instruction.modifiers:
        other = lane ^ selector
    else:
        other = (lane & segment) | (selector & ~segment)
    is_valid = other <= (lane & segment) | (bounds % LANES & ~segment)
    sources = np.arange(len(lane)) + np.where(is_valid, other - lane, 0)
    target, *validity = listed(targets)
    threads.write(target, "b32", threads.read(source, "b32")[sources])
    for predicate in validity:
        threads.write(predicate, "pred", is_valid)


@opcode("vote", "sync ballot", joins_warp=True)
def ballot(threads, _, target, vote, members):
    _require_all_lanes(threads, members)
    votes = np.packbits(threads.read(vote, "pred"), bitorder="little").view(np.uint32)
    threads.write(target, "b32", votes.repeat(LANES))


_REDUCTIONS = {"add": np.sum, "min": np.min, "max": np.max}


@opcode("redux", "sync add min max", joins_warp=True)
def reduce(threads, instruction, target, source, members):
    _require_all_lanes(threads, members)
    (kind,), (name,) = instruction.types, instruction.modifiers - {"sync"}
    results = _REDUCTIONS[name](threads.read(source, kind).reshape(-1, LANES), axis=1)
    threads.write(target, kind, results.repeat(LANES))


# Tensor cores take their operands in tiles of 8 rows of 16 bytes. One register across a warp holds
# one tile, with four lanes to a row.


def _rows_of_tiles(threads, address, tiles):
    """Lane 8t + r names row r of tile t. Returns those addresses, and the threads behind them."""
    names_a_row = threads.active % LANES < 8 * tiles
    return threads.address(address)[names_a_row], threads.active[names_a_row]


@opcode("ldmatrix", "sync aligned m8n8 x1 x2 x4 trans shared", joins_warp=True)
def load_tiles(threads, instruction, targets, address):
    addresses, who = _rows_of_tiles(threads, address, len(targets))
    data = threads.memory.load("shared", addresses, 16, threads, who)
    tiles = data.view(np.uint16).reshape(-1, len(targets), 8, 8)
    if "trans" in instruction.modifiers:
        tiles = tiles.mT.copy()
    for target, tile in zip(targets, tiles.swapaxes(0, 1)):
        threads.write(target, "b32", tile.ravel().view(np.uint32))


@opcode("stmatrix", "sync aligned m8n8 x1 x2 x4 trans shared", joins_warp=True)
def store_tiles(threads, instruction, address, sources):
    addresses, who = _rows_of_tiles(threads, address, len(sources))
    registers = [threads.read(source, "b32") for source in sources]
    tiles = np.stack([bits.view(np.uint16).reshape(-1, 8, 8) for bits in registers], axis=1)
    if "trans" in instruction.modifiers:
        tiles = tiles.mT
    threads.memory.store("shared", addresses, tiles.reshape(-1, 8).view(np.uint8), threads, who)


@opcode("mma", "sync aligned m16n8k8 m16n8k16 row col", joins_warp=True)
def multiply_tiles(threads, instruction, targets, a, b, addends):
    """D [16, 8] = A [16, K] B [K, 8] + C, for each warp.

    A's tiles go down and then across, and B's are transposed. Of C and D, a lane holds two
    neighbours in the upper half and then two in the lower.
    """
    total_kind, kind, _, _ = instruction.types
    warps = len(threads.active) // LANES

    def tile(register):
        values = decode(threads.read(register, "b32"), kind if kind == "tf32" else f"{kind}x2")
        return values.astype(np.float64).reshape(warps, 8, -1)

    left = np.block([[tile(register) for register in a[half::2]] for half in range(2)])
    right = np.block([tile(register) for register in b]).mT
    by_lane = (left @ right).reshape(warps, 2, LANES, 2).swapaxes(1, 2).reshape(-1, 4)
    threads.write_vector(targets, total_kind, by_lane + threads.read_vector(addends, total_kind))

"""A launch's parameters, shared memory and tensors, with a check on every access.

A pointer carries the number of its buffer in bits that no real address uses. So an access that
strays from one buffer is caught even where it lands in another.
"""

import ctypes

import numpy as np

from .errors import KernelError, RaceError
from .races import History
from .threads import LANES

_TAG_SHIFT = 48


class Buffer:
    """Bytes, of which kernels may touch the `allowed` ones. Races are tracked cell by cell."""

    def __init__(self, name, data, cell_size):
        self.name, self.data, self.cell_size = name, data, cell_size
        self.allowed = np.zeros(len(data), bool)
        self.warps = History(len(data) // cell_size, "warp")
        self.blocks = History(len(data) // cell_size, "block")

    def load(self, offsets, size, warps, blocks):
        """[len(offsets), size] bytes, each row for a thread of one of `warps` and `blocks`."""
        places, cells = self._locate(offsets, size)
        self.warps.read(cells, warps)
        self.blocks.read(cells, blocks)
        return self.data[places]

    def store(self, offsets, values, warps, blocks):
        places, cells = self._locate(offsets, values.shape[1])
        changes = (self.data[places] != values).reshape(*cells.shape, -1).any(2)
        self.warps.write(cells, warps, changes)
        self.blocks.write(cells, blocks, changes)
        self.data[places] = values
        if (self.data[places] != values).any():
            raise RaceError("two threads write different values to one place")

    def _locate(self, offsets, size):
        places = offsets[:, None] + np.arange(size)
        if offsets.min() < 0 or offsets.max() + size > len(self.data):
            raise KernelError(f"an access outside {self.name}")
        if not self.allowed[places].all():
            raise KernelError(f"an access outside {self.name}")
        return places, places[:, :: self.cell_size] // self.cell_size


def _rows(array, size):
    """A view with one row for each aligned access of `size` elements."""
    return array[: len(array) // size * size].reshape(-1, size)


def _buffers_of(tensors):
    """The address of each storage -> its buffer, in which only these tensors' bytes are allowed."""
    buffers = {}
    for tensor in filter(lambda tensor: tensor.numel(), tensors):
        storage, size = tensor.untyped_storage(), tensor.itemsize
        start = storage.data_ptr()
        if start not in buffers:
            data = np.frombuffer((ctypes.c_char * storage.nbytes()).from_address(start), np.uint8)
            buffers[start] = Buffer(f"a tensor {list(tensor.shape)} of {tensor.dtype}", data, size)
        np.lib.stride_tricks.as_strided(
            buffers[start].allowed[tensor.data_ptr() - start :],
            (*tensor.shape, size),
            (*(stride * size for stride in tensor.stride()), 1),
        )[...] = True
    return buffers


class Memory:
    def __init__(self, launch):
        padded = [argument + bytes(-len(argument) % 8) for argument in launch.arguments]
        words = np.frombuffer(b"".join(padded), np.int64).copy()
        self._parameters = words.view(np.uint8)
        self._global = dict(enumerate(_buffers_of(launch.tensors).items(), 1))
        for tag, (start, buffer) in self._global.items():
            words[(start <= words) & (words < start + len(buffer.data))] += tag << _TAG_SHIFT
        self._shared_size = launch.shared_bytes

    def start_blocks(self, count):
        """Each has shared memory of its own, which starts as NaN."""
        data = np.full(count * self._shared_size, 0xFF, np.uint8)
        self._shared = Buffer("shared memory", data, cell_size=1)
        self._shared.allowed[:] = True
        self.pass_barrier()

    def pass_barrier(self):
        """It orders the warps of each block, in both kinds of memory. Nothing orders blocks."""
        for buffer in (self._shared, *(buffer for _, buffer in self._global.values())):
            buffer.warps.forget()

    def load(self, space, addresses, size, threads, who):
        """[len(addresses), size] bytes. `who` has the index of the thread behind each address."""
        _check_alignment(addresses, size)
        if space == "param":
            if addresses.min() < 0 or addresses.max() + size > len(self._parameters):
                raise KernelError("an access outside the parameters")
            return _rows(self._parameters, size).take(addresses // size, axis=0)
        values = np.empty((len(addresses), size), np.uint8)
        for buffer, part, offsets in self._resolve(space, addresses, size, threads, who):
            values[part] = buffer.load(offsets, size, *_parties(threads, who[part]))
        return values

    def store(self, space, addresses, values, threads, who):
        _check_alignment(addresses, size := values.shape[1])
        for buffer, part, offsets in self._resolve(space, addresses, size, threads, who):
            buffer.store(offsets, values[part], *_parties(threads, who[part]))

    def _resolve(self, space, addresses, size, threads, who):
        """Each buffer that is accessed, which of the addresses lie in it, and their offsets."""
        if space == "shared":
            if addresses.min() < 0 or addresses.max() + size > self._shared_size:
                raise KernelError(f"an access outside {self._shared_size} bytes of shared memory")
            offsets = who // threads.block_size * self._shared_size + addresses
            yield self._shared, slice(None), offsets
            return
        tags = addresses >> _TAG_SHIFT
        for tag in np.unique(tags).tolist():
            if tag not in self._global:
                raise KernelError("an access outside every tensor of the call")
            start, buffer = self._global[tag]
            part = tags == tag
            yield buffer, part, addresses[part] - (tag << _TAG_SHIFT) - start


def _parties(threads, who):
    return who // LANES, threads.first_block + who // threads.block_size


def _check_alignment(addresses, size):
    if (addresses & (size - 1)).any():
        raise KernelError(f"a misaligned access of {size} bytes")

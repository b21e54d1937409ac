"""Memory that remembers who touched it last."""

import numpy as np

# An accessor is (block << 32) + (barriers passed << 8) + warp.
BARRIER, SEVERAL_WARPS = 1 << 8, 255


class Memory:
    def __init__(self, name, size, faults, blocks):
        self.name, self.faults = name, faults
        self.bytes = np.full(size, 0xFF, np.uint8)  # Unwritten floats are NaN.
        self.valid = np.zeros(size, bool)
        self.writer, self.reader = np.full((2, size), -1, np.int64)
        self.arrived = {}  # at each address of an atomic, the blocks so far
        # whether one block's atomic came after another's
        self.acquired = np.zeros((blocks + 1, blocks + 1), bool)

    def read(self, addresses, size, accessors, text):
        cells = self._cells(addresses, size, text)
        first, own = cells[:, :: min(size, 4)], accessors[:, None]
        if self._concurrent(self.writer[first], own).any():
            self.faults[f"race in {self.name} memory: {text}"] += 1
        earlier = self.reader[first]
        self.reader[first] = own
        shared = (self.reader[first] != own) | ((earlier >> 8 == own >> 8) & (earlier != own))
        self.reader[first[shared]] |= SEVERAL_WARPS
        return self.bytes[cells]

    def write(self, addresses, values, accessors, text):
        cells = self._cells(addresses, values.shape[1], text)
        first, own = cells[:, :: min(values.shape[1], 4)], accessors[:, None]
        concurrent = self._concurrent(self.writer[first], own) | self._concurrent(self.reader[first], own)
        if (concurrent.any(1) & (self.bytes[cells] != values).any(1)).any():
            self.faults[f"race in {self.name} memory: {text}"] += 1
        self.writer[first], self.bytes[cells] = own, values
        if (self.bytes[cells] != values).any() and not self._differ_by_rounding(
            self.bytes[cells], values, text
        ):
            self.faults[f"threads write different values to one place of {self.name} memory: {text}"] += 1

    def add_atomically(self, addresses, values, blocks, text):
        """Returns what each thread found. With `blocks`, it orders their memory too."""
        words, places = self.bytes.view(values.dtype), self._cells(addresses, 4, text)[:, 0] // 4
        if blocks is None:
            np.add.at(words, places, values)
            return values
        found = np.empty_like(values)
        for index in np.random.default_rng(0).permutation(len(places)):  # Any block may be the last.
            place, earlier = places[index], self.arrived.setdefault(places[index], [])
            found[index], words[place] = words[place], words[place] + values[index]
            self.acquired[blocks[index], earlier] = True
            earlier.append(blocks[index])
        return found

    def _cells(self, addresses, size, text):
        if (addresses % size).any():
            self.faults[f"misaligned in {self.name} memory: {text}"] += 1
        inside = np.clip(addresses, 0, len(self.bytes) - size)
        if not (self.valid[inside] & self.valid[inside + size - 1] & (inside == addresses)).all():
            self.faults[f"out of bounds in {self.name} memory: {text}"] += 1
        return inside[:, None] + np.arange(size)

    def _concurrent(self, earlier, own):
        """Another block with no atomic since, or another warp with no barrier since."""
        other_block = earlier >> 32 != own >> 32
        if self.arrived:
            other_block &= ~self.acquired[own >> 32, earlier >> 32]
        return (earlier >= 0) & (((earlier >> 8 == own >> 8) & (earlier != own)) | other_block)

    @staticmethod
    def _differ_by_rounding(kept, written, text):
        """After a reduction, the lanes hold one sum, added in different orders."""
        if kept.shape[1] < 4:
            return False
        dtype, share = (np.float64, 1e-11) if "b64" in text else (np.float32, 1e-4)
        kept, written = kept.view(dtype), np.ascontiguousarray(written).view(dtype)
        return np.nanmax(np.abs(kept - written)) <= share * np.nanmax(np.abs(written))

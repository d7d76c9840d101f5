"""Reference-counted KV blocks, and the prefix cache over them."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A block that nobody holds keeps its contents, and its hash, until it is needed again."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        # A stack, so that memory is touched only as far as the load needs.
        self._empty = list(reversed(range(size)))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest prefix that is cached."""
        found = []
        for block_hash in hashes:
            if (block := self._by_hash.get(block_hash)) is None:
                break
            found.append(block)
        return found

    def acquire(self, count: int, found: Sequence[int] = ()) -> list[int] | None:
        """Hold the `found` blocks and `count` new ones, or none at all if there are too few."""
        if count + sum(self._holders[block] == 0 for block in found) > self.free:
            return None
        for block in found:
            self._holders[block] += 1
            self._evictable.pop(block, None)
        return [*found, *(self._take() for _ in range(count))]

    def publish(self, block: int, block_hash: bytes) -> None:
        """Offer a full block to later requests, unless they already have one like it."""
        if self._by_hash.setdefault(block_hash, block) == block:
            self._hashes[block] = block_hash

    def release(self, blocks: Sequence[int]) -> None:
        # In reverse, so that a sequence's tail is evicted before the prefix that others may share.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            if block in self._hashes:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def _take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._by_hash[self._hashes.pop(block)]
        self._holders[block] = 1
        return block

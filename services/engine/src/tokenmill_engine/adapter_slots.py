"""Which adapter is in which of the workers' slots.

Steps run in order, so a slot can be refilled as soon as its last request is released.
"""

from dataclasses import dataclass


@dataclass
class _BusySlot:
    slot: int
    newest_id: int
    """The id of the newest request at the time when the adapter took the slot."""
    users: int = 0


class AdapterSlots:
    """An unused adapter stays until its slot is needed. The least recently used goes first."""

    def __init__(self, count: int) -> None:
        self._empty = list(reversed(range(count)))
        self._idle: dict[str, int] = {}
        self._busy: dict[str, _BusySlot] = {}
        self._placed: list[tuple[int, str]] = []

    def has_room(self, adapter: str) -> bool:
        return bool(adapter in self._busy or self._idle or self._empty)

    def may_overtake(self, adapter: str, id: int) -> bool:
        """Return whether a request may join its adapter ahead of one that waits for a slot.

        The slot that is nearest to being free takes no newcomers, so that the wait ends. It does
        take those that were there before it, or adapters that alternate would never be batched.
        """
        busy = self._busy[adapter]
        emptiest = min(self._busy.values(), key=lambda other: other.users)
        return busy is not emptiest or id <= busy.newest_id

    def acquire(self, adapter: str, newest_id: int) -> int:
        if adapter not in self._busy:
            if (slot := self._idle.pop(adapter, None)) is None:
                slot = self._empty.pop() if self._empty else self._idle.pop(next(iter(self._idle)))
                self._placed.append((slot, adapter))
            self._busy[adapter] = _BusySlot(slot, newest_id)
        self._busy[adapter].users += 1
        return self._busy[adapter].slot

    def release(self, adapter: str) -> None:
        self._busy[adapter].users -= 1
        if not self._busy[adapter].users:
            self._idle[adapter] = self._busy.pop(adapter).slot

    def take_placed(self) -> list[tuple[int, str]]:
        placed, self._placed = self._placed, []
        return placed

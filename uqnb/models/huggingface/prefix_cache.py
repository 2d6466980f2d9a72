"""The assignment of KV cache slots to prefixes, with eviction of the least recently used."""

import numpy as np

from .runner import TokenIds

ROOT = -1  # the parent slot of a sequence's first token
GROWTH_SLOTS = 512


class PrefixCache:
    """A trie with one slot for each token after each distinct prefix, so that a sequence is a list of slots."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.children: dict[tuple[int, int], int] = {}  # (parent slot, token id) -> slot
        self.free_slots: list[int] = []
        self.initialized_count = 0  # The memory of later slots is untouched.
        self.last_used = np.zeros(capacity, int)  # the value of `clock` at each slot's last use; 0 if it is free
        self.clock = 0

    def release_slots(self) -> None:
        """Unpin all slots, so that they can be evicted."""
        self.clock += 1

    def match_prefix(self, token_ids: TokenIds) -> list[int]:
        """Return the slots of the longest cached prefix of `token_ids`, pinned until `release_slots`."""
        slots: list[int] = []
        slot, get_child = ROOT, self.children.get
        for token_id in token_ids:
            slot = get_child((slot, token_id), ROOT)
            if slot == ROOT:
                break
            slots.append(slot)
        self.last_used[slots] = self.clock
        return slots

    def allocate_slots(self, slots: list[int], token_ids: TokenIds) -> bool:
        """Extend the pinned `slots` to all of `token_ids`. Return False if too few slots can be freed."""
        cached_count = len(slots)
        while len(self.free_slots) < len(token_ids) - cached_count:
            if not self._grow_or_evict():
                return False
        for token_id in token_ids[cached_count:]:
            parent, slot = slots[-1] if slots else ROOT, self.free_slots.pop()
            self.children[parent, token_id] = slot
            slots.append(slot)
        self.last_used[slots[cached_count:]] = self.clock
        return True

    def _grow_or_evict(self) -> bool:
        """Initialize more slots while few are unpinned, and otherwise evict the older half of the unpinned slots."""
        last_used = self.last_used[: self.initialized_count]
        unpinned_times = last_used[(last_used > 0) & (last_used < self.clock)]
        if len(last_used) < self.capacity and len(unpinned_times) < max(2 * GROWTH_SLOTS, len(last_used) // 4):
            self.initialized_count = min(self.capacity, len(last_used) + GROWTH_SLOTS)
            self.free_slots += reversed(range(len(last_used), self.initialized_count))
            return True
        if not len(unpinned_times):
            return False
        # A slot is used whenever its descendants are, so no slot outlives its parent.
        last_used[last_used <= np.median(unpinned_times)] = 0
        is_used = last_used.tolist()
        self.children = {edge: slot for edge, slot in self.children.items() if is_used[slot]}
        self.free_slots = np.flatnonzero(last_used == 0)[::-1].tolist()
        return True

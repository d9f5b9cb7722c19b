"""Who holds which cache blocks and recurrent states. Only numbers: the tensors are the runner's."""

import hashlib
from array import array
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from nano_npu.config import EngineConfig
from nano_npu.plan import SCRATCH, ZERO_STATE, Capacity
from nano_npu.request import Request


class BlockPool:
    """Reference-counted ids. A released id stays findable by its hash until it is taken again."""

    def __init__(self, ids: range) -> None:
        self.refs = dict.fromkeys(ids, 0)
        self.free = OrderedDict.fromkeys(ids)  # the next to be taken comes first
        self.by_hash: dict[bytes, int] = {}
        self.hash_of: dict[int, bytes] = {}

    def take(self) -> int:
        id, _ = self.free.popitem(last=False)
        if id in self.hash_of:
            del self.by_hash[self.hash_of.pop(id)]
        self.refs[id] = 1
        return id

    def share(self, id: int) -> None:
        self.free.pop(id, None)
        self.refs[id] += 1

    def release(self, id: int) -> None:
        self.refs[id] -= 1
        if not self.refs[id]:
            self.free[id] = None
            self.free.move_to_end(id, last=id in self.hash_of)  # what no one can find goes first

    def publish(self, id: int, hash: bytes) -> None:
        if hash not in self.by_hash:  # otherwise two requests computed it at once, and one copy will do
            self.by_hash[hash], self.hash_of[id] = id, hash


@dataclass
class _Progress:
    state_slot: int  # holds the state after the request's launched tokens
    edges: list[int]  # positions at which to leave a snapshot
    snapshots: dict[int, int]  # those that it holds, by position


class StateSlots:
    """Slots of recurrent state, which cannot be rewound as KV can.

    A step reads a request's state from one slot and writes it to others, so nothing is ever copied.
    Each seat owns a slot for every token that it may verify at once. The remaining slots are
    snapshots: states at block edges, found by the block's hash and never written again.
    """

    def __init__(self, num_table_rows: int, num_snapshots: int, num_drafts: int) -> None:
        self.slots_per_request = 1 + num_drafts
        first = self._own_slot(num_table_rows)
        self.pool = BlockPool(range(first, first + num_snapshots))
        self.progress: dict[Request, _Progress] = {}

    def _own_slot(self, table_row: int) -> int:
        return ZERO_STATE + 1 + table_row * self.slots_per_request

    def admit(self, request: Request, start: int, hash: bytes | None, edges: list[int]) -> None:
        snapshots = {} if hash is None else {start: self.pool.by_hash[hash]}
        for state_slot in snapshots.values():
            self.pool.share(state_slot)
        self.progress[request] = _Progress(snapshots.get(start, ZERO_STATE), edges, snapshots)

    def cut(self, request: Request, start: int, end: int) -> int:
        """A chunk ends exactly where a snapshot is due."""
        return min([end, *(edge for edge in self.progress[request].edges if edge > start)])

    def advance(self, request: Request, start: int, end: int, num_drafts: int) -> tuple[int, list[int]]:
        """The slot that a chunk reads, and the slot that each of its tokens writes."""
        progress, own = self.progress[request], self._own_slot(request.table_row)
        kept = list(range(own, own + 1 + num_drafts))
        if end in progress.edges and self.pool.free:
            progress.snapshots[end] = kept[-1] = self.pool.take()
        read, progress.state_slot = progress.state_slot, kept[-1]
        return read, [SCRATCH] * (end - start - len(kept)) + kept

    def commit(self, request: Request, num_rejected: int, last_hash: bytes | None) -> None:
        progress = self.progress[request]
        progress.state_slot -= num_rejected
        for edge, state_slot in list(progress.snapshots.items()):
            if edge == request.num_computed and last_hash is not None:
                self.pool.publish(state_slot, last_hash)
            elif edge < request.num_computed:
                self.pool.release(progress.snapshots.pop(edge))

    def release(self, request: Request) -> None:
        for state_slot in self.progress.pop(request).snapshots.values():
            self.pool.release(state_slot)


class KVCache:
    """The block table, with a row (a seat) for each running request, and the prefix cache over it."""

    def __init__(self, config: EngineConfig, capacity: Capacity) -> None:
        self.block_size = config.block_size
        self.prefix_caching = config.enable_prefix_caching
        # A draft head's KV at a position also depends on the next token, so a hash covers that too.
        self.hash_overhang = int(config.has_draft_head)
        self.pool = BlockPool(range(SCRATCH + 1, SCRATCH + 1 + capacity.num_blocks))
        self.free_table_rows = list(reversed(range(capacity.max_num_seqs)))
        self.table = np.zeros((capacity.max_num_seqs, self.blocks_for(capacity.max_model_len)), np.int32)
        self.states = None
        if capacity.num_snapshots is not None:
            self.states = StateSlots(capacity.max_num_seqs, capacity.num_snapshots, config.num_drafts)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def admit(self, request: Request, num_tokens: int) -> int | None:
        """Seat a request with room for `num_tokens`. Returns how many are cached, or None if it must wait."""
        if not self.free_table_rows:
            return None
        hits = self._lookup(request)
        kv_hit = len(hits) * self.block_size
        while self.states and hits and request.hashes[len(hits) - 1] not in self.states.pool.by_hash:
            hits.pop()  # a hit must end where there is a snapshot too
        held = sum(block not in self.pool.free for block in hits)
        if self.blocks_for(num_tokens) - held > len(self.pool.free):
            return None

        request.table_row, request.num_blocks = self.free_table_rows.pop(), len(hits)
        self.table[request.table_row, : len(hits)] = hits
        for block in hits:
            self.pool.share(block)
        self.grow(request, num_tokens)
        num_cached = len(hits) * self.block_size
        if self.states:
            # Worth keeping: where this prompt leaves those before it, and where a repeat would resume.
            last_edge = (len(request.tokens) - 1) // self.block_size * self.block_size
            edges = [kv_hit, last_edge] if self.prefix_caching else []
            self.states.admit(request, num_cached, request.hashes[len(hits) - 1] if hits else None, edges)
        return num_cached

    def grow(self, request: Request, num_tokens: int) -> bool:
        """Give a running request room for `num_tokens`, unless the pool is short."""
        needed = max(self.blocks_for(num_tokens), request.num_blocks)
        if needed - request.num_blocks > len(self.pool.free):
            return False
        for index in range(request.num_blocks, needed):
            self.table[request.table_row, index] = self.pool.take()
        request.num_blocks = needed
        return True

    def commit(self, request: Request, start: int, num_rejected: int) -> None:
        """Make findable what a step computed from `start` on."""
        first, last = start // self.block_size, request.num_computed // self.block_size
        hash = None
        if first < last and self.prefix_caching:
            for index in range(first, last):
                hash = self._hash(request, index)
                self.pool.publish(int(self.table[request.table_row, index]), hash)
        if self.states:
            self.states.commit(request, num_rejected, hash)

    def release(self, request: Request) -> None:
        """Safe with a step in flight: the device runs steps in order, so the next owner writes later."""
        blocks = self.table[request.table_row, : request.num_blocks]
        for block in reversed(blocks.tolist()):  # tails are evicted first: they are useless without heads
            self.pool.release(block)
        blocks[:] = SCRATCH
        request.num_blocks = 0
        self.free_table_rows.append(request.table_row)
        if self.states:
            self.states.release(request)

    def _lookup(self, request: Request) -> list[int]:
        # One token is always left to compute, for its logits. Prompt logprobs need those of all tokens.
        reusable = len(request.prompt_logprobs) if request.lacks_prompt_logprobs else len(request.tokens)
        hits = []
        for index in range((reusable - 1) // self.block_size if self.prefix_caching else 0):
            block = self.pool.by_hash.get(self._hash(request, index))
            if block is None:
                break
            hits.append(block)
        return hits

    def _hash(self, request: Request, index: int) -> bytes:
        """Block `index` with all that comes before it. The request keeps it, through preemption too."""
        if index == len(request.hashes):
            start, end = index * self.block_size, (index + 1) * self.block_size + self.hash_overhang
            hasher = hashlib.sha256(request.hashes[-1] if index else b"")
            hasher.update(array("i", request.tokens[start:end]))
            for image in request.prompt.images:  # every picture has the same placeholder ids
                if start <= image.start < end:
                    hasher.update(image.digest)
            request.hashes.append(hasher.digest())
        return request.hashes[index]

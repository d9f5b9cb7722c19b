"""Who holds which cache blocks and recurrent states. Only numbers: `memory.py` makes the tensors.

The cache is *paged*: a request's keys and values (KV) lie in blocks of `block_size` tokens, anywhere in one
pool. Those of position p are in block `table[request.table_row, p // block_size]`, at `p % block_size`.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nano_npu.config import EngineConfig
from nano_npu.request import Request

# Padding writes to block 0 and state slot 0, which no request reads. Ascend's scatter takes no -1.
SCRATCH = 0
# State slot 1 is never written, so a request at position 0 reads zeros from it.
ZERO_STATE = 1

_MAX_COMPARED = 4  # waiting requests with which a recurrent model's prompt is compared


class Capacity(NamedTuple):
    """What one attention group has room for. `memory.py` settles the last two once the model is loaded."""

    max_model_len: int
    max_num_seqs: int
    max_num_tokens: int  # in one step
    num_blocks: int = 0  # without the scratch block
    num_state_slots: int = 0  # of recurrent state, without the two above

    @property
    def is_recurrent(self) -> bool:
        return self.num_state_slots > 0


class PrefixHit(NamedTuple):
    """What the prefix cache has of a waiting request."""

    blocks: list[int]
    num_tokens: int  # in those blocks
    num_with_kv: int  # more than that, if a recurrent model has KV for tokens but no snapshot
    will_grow: bool  # whether a running request is about to publish more of it


class BlockPool:
    """Reference-counted ids. A released id stays findable by its hash until it is taken again."""

    def __init__(self, ids: range) -> None:
        self.refs = dict.fromkeys(ids, 0)
        self.free = OrderedDict.fromkeys(ids)  # the next to be taken comes first
        self.by_hash: dict[bytes, int] = {}
        self.hash_of: dict[int, bytes] = {}

    def take(self) -> int:
        id, _ = self.free.popitem(last=False)
        if id in self.hash_of:  # this is eviction
            del self.by_hash[self.hash_of.pop(id)]
        self.refs[id] = 1
        return id

    def share(self, id: int) -> None:
        self.free.pop(id, None)
        self.refs[id] += 1

    def release(self, id: int) -> None:
        self.refs[id] -= 1
        if self.refs[id] == 0:
            self.free[id] = None
            self.free.move_to_end(id, last=id in self.hash_of)  # what no one can find is reused first

    def publish(self, id: int, hash: bytes) -> None:
        if hash not in self.by_hash:  # otherwise two requests computed it at once, and one copy will do
            self.by_hash[hash] = id
            self.hash_of[id] = hash

    def unpublish_all(self) -> None:
        self.by_hash.clear()
        self.hash_of.clear()


class KVCache:
    """The block table, with a row for each running request, and the prefix cache over it.

    The prefix cache is only an index. A full block is *published* under a hash of all the tokens up to its
    end, and a later request that begins with those tokens shares it.
    """

    def __init__(self, config: EngineConfig, capacity: Capacity) -> None:
        self.block_size = config.block_size
        self.max_model_len = capacity.max_model_len
        self.prefix_caching = config.enable_prefix_caching
        # A draft head writes its KV ahead of the tokens that the step itself computes.
        self.lookahead = config.num_drafts - 1 if config.has_draft_head else 0
        # Its KV at a position also depends on the next token, so a block's hash covers that too.
        self.hash_overhang = 1 if config.has_draft_head else 0

        self.pool = BlockPool(range(SCRATCH + 1, SCRATCH + 1 + capacity.num_blocks))
        self.table = np.zeros((capacity.max_num_seqs, self._blocks_for(capacity.max_model_len)), np.int32)
        self.free_table_rows = list(reversed(range(capacity.max_num_seqs)))
        self.states = StateSlots(capacity, config.num_drafts) if capacity.is_recurrent else None
        self.promised: dict[bytes, Request] = {}  # hashes that a running request has yet to publish
        self.held: dict[Request, list[int]] = {}  # see `release_held`
        self.dirty: list[int] = []

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-min(num_tokens + self.lookahead, self.max_model_len) // self.block_size)

    @property
    def num_used(self) -> int:
        num_held = sum(map(len, self.held.values()))
        return len(self.pool.refs) - len(self.pool.free) - num_held

    def lookup(self, request: Request) -> PrefixHit:
        """The cached blocks that a waiting request begins with."""
        hashes = self._reusable_hashes(request)
        blocks = []
        for hash in hashes:
            if hash not in self.pool.by_hash:
                break
            blocks.append(self.pool.by_hash[hash])
        num_with_kv = len(blocks) * self.block_size
        if self.states:  # a hit must end where there is a snapshot too
            del blocks[self.states.num_resumable(hashes[: len(blocks)]) :]
        will_grow = not self.promised.keys().isdisjoint(hashes[len(blocks) :])
        return PrefixHit(blocks, len(blocks) * self.block_size, num_with_kv, will_grow)

    def admit(self, request: Request, hit: PrefixHit, queued_behind: Sequence[Request]) -> bool:
        """Give a request blocks for its whole prompt, lest it be preempted halfway, or return False."""
        num_in_use = sum(block not in self.pool.free for block in hit.blocks)  # these cost the pool nothing
        if self._blocks_for(len(request.tokens)) - num_in_use > len(self.pool.free):
            return False

        request.table_row = self.free_table_rows.pop()
        request.num_blocks = len(hit.blocks)
        self.table[request.table_row, : len(hit.blocks)] = hit.blocks
        for block in hit.blocks:
            self.pool.share(block)
        self.grow(request, len(request.tokens))

        hashes = self._reusable_hashes(request)
        to_publish = hashes[len(hit.blocks) :]
        if self.states:
            edges = self._snapshot_edges(request, hit, queued_behind)
            last_hash = hashes[len(hit.blocks) - 1] if hit.blocks else None
            self.states.admit(request, hit.num_tokens, last_hash, edges)
            to_publish = [self._hash(request, edge // self.block_size - 1) for edge in edges]
        self.promised |= dict.fromkeys(to_publish, request)
        return True

    def grow(self, request: Request, num_tokens: int) -> bool:
        """Give a running request room for `num_tokens`, unless the pool is short."""
        if num_tokens + self.lookahead <= request.num_blocks * self.block_size:  # as in most steps
            return True
        num_blocks = self._blocks_for(num_tokens)
        if num_blocks - request.num_blocks > len(self.pool.free):
            return False
        while request.num_blocks < num_blocks:
            self.table[request.table_row, request.num_blocks] = self.pool.take()
            request.num_blocks += 1
        return True

    def commit(self, request: Request, start: int, num_rejected: int) -> None:
        """Publish the blocks that a step has filled, having computed from `start` on."""
        last_hash = None
        if self.prefix_caching:
            for index in range(start // self.block_size, request.num_computed // self.block_size):
                last_hash = self._hash(request, index)
                self.pool.publish(int(self.table[request.table_row, index]), last_hash)
                self.promised.pop(last_hash, None)
        if self.states:
            self.states.commit(request, num_rejected, last_hash)

    def release(self, request: Request) -> None:
        """Take back a request's row and blocks. A step in flight may go on reading the published ones."""
        for hash in request.hashes:
            if self.promised.get(hash) is request:
                del self.promised[hash]
        blocks = self.table[request.table_row, : request.num_blocks].tolist()
        self.table[request.table_row, : request.num_blocks] = SCRATCH
        self.free_table_rows.append(request.table_row)
        request.num_blocks = 0
        if self.states:
            self.states.release(request)

        self.held[request] = [block for block in blocks if block not in self.pool.hash_of]
        for block in reversed(blocks):  # tails are evicted first: they are useless without heads
            if block in self.pool.hash_of:
                self.pool.release(block)
        if not request.is_in_flight:
            self.release_held(request)

    def release_held(self, request: Request) -> None:
        """The unpublished blocks wait for the request's last step, which may yet write a NaN into them."""
        blocks = self.held.pop(request)
        for block in reversed(blocks):
            self.pool.release(block)
        if request.is_tainted:  # kernels load whole blocks, so even a masked NaN would reach the next owner
            self.dirty += blocks

    def take_dirty(self) -> list[int]:
        """The blocks that the next step must zero first."""
        dirty = self.dirty
        self.dirty = []
        return dirty

    def forget_prefixes(self) -> None:
        self.pool.unpublish_all()
        if self.states:
            self.states.pool.unpublish_all()

    def _reusable_hashes(self, request: Request) -> list[bytes]:
        """Those of the blocks that a prefix hit may cover."""
        num_blocks = request.num_skippable // self.block_size if self.prefix_caching else 0
        for index in range(len(request.hashes), num_blocks):
            self._hash(request, index)
        return request.hashes[:num_blocks]

    def _hash(self, request: Request, index: int) -> bytes:
        """Of block `index` and all that comes before it. The request keeps it, through preemption too."""
        if index == len(request.hashes):
            start = index * self.block_size
            end = start + self.block_size + self.hash_overhang
            hasher = hashlib.sha256(request.hashes[-1] if index else b"")
            hasher.update(array("i", request.tokens[start:end]))
            for image in request.prompt.images:  # every image has the same placeholder ids
                if start <= image.start < end:
                    hasher.update(image.digest)
            request.hashes.append(hasher.digest())
        return request.hashes[index]

    def _snapshot_edges(
        self, request: Request, hit: PrefixHit, queued_behind: Sequence[Request]
    ) -> list[int]:
        """The positions at which another request is likely to want this one's recurrent state."""
        hashes = self._reusable_hashes(request)
        edges = {
            len(hashes) * self.block_size,  # for a repeat of the whole prompt
            hit.num_with_kv,  # where it parts from the earlier prompts
        }
        alike = [other for other in queued_behind if self._reusable_hashes(other)[:1] == hashes[:1]]
        for other in alike[:_MAX_COMPARED]:  # and from the next ones that begin as it does
            num_shared = len(set(hashes).intersection(self._reusable_hashes(other)))
            edges.add(num_shared * self.block_size)
        return sorted(edge for edge in edges if edge > hit.num_tokens)


# Only models with recurrent layers need the rest of this file.


@dataclass
class _Progress:
    """Where a running request's recurrent state is."""

    state_slot: int  # holds the state after the request's launched tokens
    edges: list[int]  # positions at which to leave a snapshot
    snapshots: dict[int, int]  # the slots of those that it holds, by position


class StateSlots:
    """Slots of recurrent state, which cannot be rewound as KV can.

    A step reads a request's state from one slot and writes it to others, so nothing is ever copied.
    Each row of the block table owns a slot for every token that it may verify at once. The remaining
    slots are snapshots: states at block edges, found by the block's hash and never written again.
    """

    def __init__(self, capacity: Capacity, num_drafts: int) -> None:
        self.slots_per_request = 1 + num_drafts
        first_snapshot = self._first_slot(capacity.max_num_seqs)
        self.pool = BlockPool(range(first_snapshot, ZERO_STATE + 1 + capacity.num_state_slots))
        self.progress: dict[Request, _Progress] = {}

    def _first_slot(self, table_row: int) -> int:
        return ZERO_STATE + 1 + table_row * self.slots_per_request

    def num_resumable(self, hashes: list[bytes]) -> int:
        """How many of these blocks come before the last snapshot among them."""
        count = len(hashes)
        while count > 0 and hashes[count - 1] not in self.pool.by_hash:
            count -= 1
        return count

    def admit(self, request: Request, start: int, last_hash: bytes | None, edges: list[int]) -> None:
        """Start from the snapshot under `last_hash`, or else from zeros."""
        progress = self.progress[request] = _Progress(ZERO_STATE, edges, snapshots={})
        if last_hash is not None:
            progress.state_slot = progress.snapshots[start] = self.pool.by_hash[last_hash]
            self.pool.share(progress.state_slot)

    def cut(self, request: Request, start: int, end: int) -> int:
        """A chunk ends exactly where a snapshot is due."""
        edges_ahead = [edge for edge in self.progress[request].edges if edge > start]
        return min([end, *edges_ahead])

    def advance(self, request: Request, start: int, end: int, num_drafts: int) -> tuple[int, list[int]]:
        """The slot that a chunk reads, and the slot that each of its tokens writes."""
        progress = self.progress[request]
        first = self._first_slot(request.table_row)
        kept = list(range(first, first + 1 + num_drafts))  # any draft may be the last one accepted
        if end in progress.edges and self.pool.free:
            kept[-1] = progress.snapshots[end] = self.pool.take()
        read = progress.state_slot
        progress.state_slot = kept[-1]
        return read, [SCRATCH] * (end - start - len(kept)) + kept

    def commit(self, request: Request, num_rejected: int, last_hash: bytes | None) -> None:
        progress = self.progress[request]
        # The drafts wrote consecutive slots, so this goes back to the state after the last accepted one.
        progress.state_slot -= num_rejected
        for edge, slot in list(progress.snapshots.items()):
            if edge == request.num_computed and last_hash is not None:
                self.pool.publish(slot, last_hash)
            elif edge < request.num_computed:  # the request has moved on, and reads it no more
                del progress.snapshots[edge]
                self.pool.release(slot)

    def release(self, request: Request) -> None:
        for slot in self.progress.pop(request).snapshots.values():
            self.pool.release(slot)

"""The bookkeeping of the paged KV cache. It handles only block ids; `memory.py` makes the tensors.

The cache is *paged*: a request's keys and values (KV) are stored in blocks of `block_size` tokens, anywhere
in one pool. Position p is in block `table[request.table_row, p // block_size]`, at offset `p % block_size`.

This file decides:

- What counts as a prefix cache hit: `KVCache.lookup` and `KVCache._hash`. A hit never covers a prompt's last
  token, whose logits are needed.
- Whether a request gets blocks: `KVCache.admit` and `KVCache.grow`.
- When a block enters the prefix cache: `KVCache.commit`.
- Which cached block is evicted first: the one that was released longest ago. See `BlockPool`.
- Where a recurrent model keeps its state, and when it saves a snapshot: `StateSlots`.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nano_npu.config import BLOCK_METHODS, EngineConfig
from nano_npu.request import Request

# Padding rows write to block 0 and state slot 0, which no request reads. Ascend's scatter operator does not
# accept -1 for "no slot".
SCRATCH = 0
# State slot 1 is never written, so a request at position 0 reads zeros from it.
ZERO_STATE = 1

_MAX_COMPARED = 4  # how many waiting requests `_snapshot_edges` compares a prompt with


class Capacity(NamedTuple):
    """The limits of one attention group. `memory.py` sets the last two after the model is loaded."""

    max_model_len: int
    max_num_seqs: int
    max_num_tokens: int  # in one step
    num_blocks: int = 0  # without the scratch block
    num_state_slots: int = 0  # for recurrent state, without SCRATCH and ZERO_STATE

    @property
    def is_recurrent(self) -> bool:
        return self.num_state_slots > 0


class PrefixHit(NamedTuple):
    """The part of a waiting request that is already in the prefix cache."""

    blocks: list[int]
    num_tokens: int  # in those blocks
    num_with_kv: int  # exceeds `num_tokens` if a recurrent model has KV for more tokens, but no snapshot


class BlockPool:
    """A pool of reference-counted ids. A released id can still be found by its hash until it is reused."""

    def __init__(self, ids: range) -> None:
        self.refs = dict.fromkeys(ids, 0)
        self.free = OrderedDict.fromkeys(ids)  # the next to be taken comes first
        self.by_hash: dict[bytes, int] = {}
        self.hash_of: dict[int, bytes] = {}

    def take(self) -> int:
        id, _ = self.free.popitem(last=False)
        if id in self.hash_of:  # evict the block from the prefix cache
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
            self.free.move_to_end(id, last=id in self.hash_of)  # unpublished blocks are reused first

    def publish(self, id: int, hash: bytes) -> None:
        if hash not in self.by_hash:  # if two requests computed the same block, the first copy is kept
            self.by_hash[hash] = id
            self.hash_of[id] = hash

    def unpublish_all(self) -> None:
        self.by_hash.clear()
        self.hash_of.clear()


class KVCache:
    """The block table, with a row for each running request, and the prefix cache.

    The prefix cache is only an index of blocks. A full block is *published* under a hash of all the tokens up
    to its end. A later request that begins with the same tokens shares that block.
    """

    def __init__(self, config: EngineConfig, capacity: Capacity) -> None:
        self.block_size = config.block_size
        self.max_model_len = capacity.max_model_len
        self.prefix_caching = config.enable_prefix_caching
        # A draft head is a small model that proposes draft tokens. It writes its KV ahead of the step's
        # tokens.
        self.lookahead = config.num_drafts - 1 if config.has_draft_head else 0
        if config.speculative_config and config.speculative_config.method in BLOCK_METHODS:
            self.lookahead += 2  # a block has a row for the last token and for each draft
        # A draft head's KV at a position also depends on the next token, so a block's hash includes it.
        self.hash_overhang = 1 if config.has_draft_head else 0

        self.pool = BlockPool(range(SCRATCH + 1, SCRATCH + 1 + capacity.num_blocks))
        self.table = np.zeros((capacity.max_num_seqs, self._blocks_for(capacity.max_model_len)), np.int32)
        self.free_table_rows = list(reversed(range(capacity.max_num_seqs)))
        self.states = StateSlots(capacity, config.num_drafts) if capacity.is_recurrent else None
        self.promised: dict[bytes, Request] = {}  # hashes that a running request will publish later
        self.held: dict[Request, list[int]] = {}  # see `release_held`
        self.dirty: list[int] = []

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-min(num_tokens + self.lookahead, self.max_model_len) // self.block_size)

    @property
    def num_used(self) -> int:
        num_held = sum(map(len, self.held.values()))
        return len(self.pool.refs) - len(self.pool.free) - num_held

    def lookup(self, request: Request) -> PrefixHit:
        """Find the longest run of cached blocks at the start of a waiting request."""
        hashes = self._reusable_hashes(request)
        blocks = []
        for hash in hashes:
            if hash not in self.pool.by_hash:
                break
            blocks.append(self.pool.by_hash[hash])
        num_with_kv = len(blocks) * self.block_size
        if self.states:  # a recurrent model can resume only where it has a state snapshot
            del blocks[self.states.num_resumable(hashes[: len(blocks)]) :]
        for hash in hashes[len(blocks) :]:
            if hash in self.promised:
                request.awaited_hash = hash
        return PrefixHit(blocks, len(blocks) * self.block_size, num_with_kv)

    def should_wait(self, request: Request) -> bool:
        """Return whether a running request is computing a prefix that the last `lookup` found missing."""
        return request.awaited_hash in self.promised

    def has_room_for(self, requests: Sequence[Request]) -> bool:
        return sum(self._blocks_for(len(request.tokens)) for request in requests) <= len(self.pool.free)

    def admit(self, request: Request, hit: PrefixHit, queued_behind: Sequence[Request]) -> bool:
        """Allocate blocks for a request's whole prompt, so that its prefill is not preempted.

        Returns False, and allocates nothing, if there are too few free blocks.
        """
        num_in_use = sum(block not in self.pool.free for block in hit.blocks)  # these need no free block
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
        """Give a running request room for `num_tokens`. Returns False if there are too few free blocks."""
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
        """Publish the blocks that a step has filled. The step computed the request's tokens from `start`."""
        last_hash = None
        num_full = request.num_computed // self.block_size
        if start < num_full * self.block_size and self.prefix_caching:  # most steps fill no block
            for index in range(start // self.block_size, num_full):
                last_hash = self._hash(request, index)
                self.pool.publish(int(self.table[request.table_row, index]), last_hash)
                self.promised.pop(last_hash, None)
        if self.states:
            self.states.commit(request, num_rejected, last_hash)

    def release(self, request: Request) -> None:
        """Free a request's table row and blocks. A step in flight can still read the published blocks."""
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
        for block in reversed(blocks):  # evict later blocks first: they are useless without the earlier ones
            if block in self.pool.hash_of:
                self.pool.release(block)
        if not request.is_in_flight:
            self.release_held(request)

    def release_held(self, request: Request) -> None:
        """Free a request's unpublished blocks.

        They are held until the request's last step has ended, because that step could write NaN into them.
        """
        blocks = self.held.pop(request)
        for block in reversed(blocks):
            self.pool.release(block)
        # These blocks may hold NaN. Kernels load whole blocks, so even a masked NaN would reach the next
        # owner.
        if request.is_tainted:
            self.dirty += blocks

    def take_dirty(self) -> list[int]:
        """Return the blocks that the next step must fill with zeros first, and clear the list."""
        dirty = self.dirty
        self.dirty = []
        return dirty

    def forget_prefixes(self) -> None:
        self.pool.unpublish_all()
        if self.states:
            self.states.pool.unpublish_all()

    def _reusable_hashes(self, request: Request) -> list[bytes]:
        """Return the hashes of the blocks that a prefix cache hit may cover."""
        num_blocks = request.num_skippable // self.block_size if self.prefix_caching else 0
        for index in range(len(request.hashes), num_blocks):
            self._hash(request, index)
        return request.hashes[:num_blocks]

    def _hash(self, request: Request, index: int) -> bytes:
        """Return the hash of all tokens up to the end of block `index`.

        The request stores its hashes, and keeps them when it is preempted.
        """
        if index == len(request.hashes):
            start = index * self.block_size
            end = start + self.block_size + self.hash_overhang
            hasher = hashlib.sha256(request.hashes[-1] if index else _salt_hash(request))
            hasher.update(array("i", request.tokens[start:end]))
            for image in request.prompt.images:  # every image has the same placeholder ids
                if start <= image.start < end:
                    hasher.update(image.digest)
            request.hashes.append(hasher.digest())
        return request.hashes[index]

    def _snapshot_edges(
        self, request: Request, hit: PrefixHit, queued_behind: Sequence[Request]
    ) -> list[int]:
        """Choose the snapshot positions: those where another request is likely to resume."""
        hashes = self._reusable_hashes(request)
        edges = {
            len(hashes) * self.block_size,  # for a repeat of the whole prompt
            hit.num_with_kv,  # where this prompt diverges from earlier prompts
        }
        alike = [other for other in queued_behind if self._reusable_hashes(other)[:1] == hashes[:1]]
        for other in alike[:_MAX_COMPARED]:  # and where it diverges from waiting prompts with the same start
            num_shared = len(set(hashes).intersection(self._reusable_hashes(other)))
            edges.add(num_shared * self.block_size)
        return sorted(edge for edge in edges if edge > hit.num_tokens)


def _salt_hash(request: Request) -> bytes:
    """Start a chain of hashes. It uses a different hash function, so that no salt can pose as a prefix."""
    return hashlib.sha3_256(request.prompt.cache_salt).digest()


# Only models with recurrent layers need the rest of this file.


@dataclass
class _Progress:
    """The slots that hold a running request's recurrent state."""

    state_slot: int  # holds the state after the request's launched tokens
    edges: list[int]  # positions at which to save a snapshot
    snapshots: dict[int, int]  # the slots of the snapshots that the request holds, by position


class StateSlots:
    """The slots of recurrent state. Unlike KV, a state cannot be rolled back to an earlier token.

    A step reads a request's state from one slot and writes it to other slots, so no copy is needed. Each row
    of the block table owns one slot for every token that a step can verify. The remaining slots hold
    snapshots. A snapshot is the state at the end of a block: it is found by that block's hash, and never
    changes.
    """

    def __init__(self, capacity: Capacity, num_drafts: int) -> None:
        self.slots_per_request = 1 + num_drafts
        first_snapshot = self._first_slot(capacity.max_num_seqs)
        self.pool = BlockPool(range(first_snapshot, ZERO_STATE + 1 + capacity.num_state_slots))
        self.progress: dict[Request, _Progress] = {}

    def _first_slot(self, table_row: int) -> int:
        return ZERO_STATE + 1 + table_row * self.slots_per_request

    def num_resumable(self, hashes: list[bytes]) -> int:
        """Count these blocks up to the last one that has a snapshot."""
        count = len(hashes)
        while count > 0 and hashes[count - 1] not in self.pool.by_hash:
            count -= 1
        return count

    def admit(self, request: Request, start: int, last_hash: bytes | None, edges: list[int]) -> None:
        """Start a request from the snapshot with the hash `last_hash`, or from zeros if that is None."""
        progress = self.progress[request] = _Progress(ZERO_STATE, edges, snapshots={})
        if last_hash is not None:
            progress.state_slot = progress.snapshots[start] = self.pool.by_hash[last_hash]
            self.pool.share(progress.state_slot)

    def cut(self, request: Request, start: int, end: int) -> int:
        """Shorten a chunk so that it ends at the next snapshot position. Returns the new end."""
        edges_ahead = [edge for edge in self.progress[request].edges if edge > start]
        return min([end, *edges_ahead])

    def advance(self, request: Request, start: int, end: int, num_drafts: int) -> tuple[int, list[int]]:
        """Assign a chunk's slots. Returns the slot that it reads, and the slot that each token writes."""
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
            elif edge < request.num_computed:  # the request is past this snapshot, and no longer reads it
                del progress.snapshots[edge]
                self.pool.release(slot)

    def release(self, request: Request) -> None:
        for slot in self.progress.pop(request).snapshots.values():
            self.pool.release(slot)

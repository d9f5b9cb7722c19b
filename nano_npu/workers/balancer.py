"""Policy among attention groups: which of them gets a request, and when they start their prefills."""

from collections.abc import Sequence
from itertools import chain

from nano_npu.plan import Chunk
from nano_npu.request import Request
from nano_npu.scheduler import Scheduler

MAX_EXTRA_REQUESTS = 8  # a group with more than this above the least busy is not worth its cached prefix
PREFILL_INTERVAL = 16  # the most steps that a request waits for other groups to have prompts too


class Balancer:
    """It has a scheduler for each group. With one group it changes nothing."""

    def __init__(self, groups: Sequence[Scheduler]) -> None:
        self.groups = groups
        self.steps_since_prefill = PREFILL_INTERVAL

    def group_for(self, request: Request) -> Scheduler:
        """The group with most of the request's prefix, unless it is much busier; of equals, the idlest."""
        if len(self.groups) == 1:
            return self.groups[0]
        fewest = min(group.num_requests for group in self.groups)
        candidates = [group for group in self.groups if group.num_requests <= fewest + MAX_EXTRA_REQUESTS]
        return min(candidates, key=lambda group: (-_num_prefix_blocks(group, request), group.num_requests))

    def schedule(self) -> list[list[Chunk]]:
        """Each group's chunks for the next step."""
        if len(self.groups) == 1:
            return [self.groups[0].schedule()]
        may_admit = any(group.waiting for group in self.groups) and self._may_start_prefills()
        chunks_by_group = [group.schedule(may_admit) for group in self.groups]

        self.steps_since_prefill += 1
        if any(_has_prompt_left(chunk.request, chunk.start) for chunk in chain(*chunks_by_group)):
            self.steps_since_prefill = 0
        return chunks_by_group

    def _may_start_prefills(self) -> bool:
        """One group's prefill makes the step slow for all, so prompts that come close together share one."""
        if self.steps_since_prefill >= PREFILL_INTERVAL:
            return True
        if all(group.waiting and len(group.running) < group.capacity.max_num_seqs for group in self.groups):
            return True
        running = [request for group in self.groups for request in group.running]
        if all(request.final_token_is_in_flight for request in running):  # there is no one to slow down
            return True
        return any(_has_prompt_left(request, request.num_launched) for request in running)  # slow anyway


def _has_prompt_left(request: Request, position: int) -> bool:
    """Whether there is more to compute from here than a decode step would. After a preemption too."""
    return position < len(request.tokens) - 1


def _num_prefix_blocks(group: Scheduler, request: Request) -> int:
    """How many of the request's blocks the group has cached, or is computing for another request."""
    num_cached = len(group.cache.lookup(request).blocks)
    being_computed = [count for count, hash in enumerate(request.hashes, 1) if hash in group.cache.promised]
    return max([num_cached, *being_computed])

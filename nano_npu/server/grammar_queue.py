"""Requests wait here while every rank compiles their grammar, so that no step and no other request does."""

from collections.abc import Callable, Iterable, Set

from nano_npu.logits.grammar import GrammarOrder
from nano_npu.server.channel import Add
from nano_npu.text.grammars import translate


class GrammarQueue:
    """Knows a request by its first id. Its grammar is kept until its last sequence has ended."""

    def __init__(self, order_grammars: Callable[[GrammarOrder], dict[int, str | None]]) -> None:
        self.order_grammars = order_grammars
        self.unordered: dict[int, str] = {}  # the grammars that the ranks have not been sent yet
        self.waiting: dict[int, Add] = {}
        self.kept: dict[int, range] = {}  # the sequences of the requests that wait no longer

    def put(self, add: Add) -> None:
        self.unordered[add.first_id] = translate(add.params.structured_outputs)
        self.waiting[add.first_id] = add

    def abort(self, request_ids: Iterable[int]) -> None:
        """A request that has not begun is aborted whole, and so with its first id."""
        for first_id in request_ids:
            if self.waiting.pop(first_id, None):
                self.kept[first_id] = range(0)

    def take_compiled(self, live_ids: Set[int]) -> list[tuple[Add, str | None]]:
        """The requests that need wait no longer, each with what is wrong with its grammar, if anything."""
        ended = [first_id for first_id, ids in self.kept.items() if live_ids.isdisjoint(ids)]
        if not self.waiting and not ended:
            return []
        for first_id in ended:
            del self.kept[first_id]
        problems = self.order_grammars(GrammarOrder(self.unordered, list(self.waiting), ended))
        self.unordered = {}

        compiled = []
        for first_id, problem in problems.items():
            add = self.waiting.pop(first_id)
            self.kept[first_id] = range(first_id, first_id + len(add.prompts) * add.params.n)
            compiled.append((add, problem))
        return compiled

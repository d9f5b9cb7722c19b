"""The worker threads of the HTTP process. Work waits only behind work of its own kind."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class Lane:
    """A queue, and the threads that serve it."""

    def __init__(self, name: str, num_threads: int) -> None:
        self.threads = ThreadPoolExecutor(num_threads, name)

    async def run(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self.threads, work)


class Lanes:
    """A lane's width also bounds the memory of the work that is under way in it."""

    def __init__(self) -> None:
        self.ordinary = Lane("ordinary", 4)
        self.large_bodies = Lane("large-bodies", 2)
        self.large_replies = Lane("large-replies", 2)
        self.images = Lane("images", 32)  # these mostly wait, for a download or for their turn to decode

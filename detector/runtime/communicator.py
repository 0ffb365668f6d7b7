"""The ranks of a run, and the few things that they tell each other outside DDP."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from detector.runtime.context import RankContext, Rendezvous
from detector.utils.errors import UserError

T = TypeVar("T")

_PATIENCE = timedelta(minutes=30)  # rank 0 checks all the images alone, on a file system that may be cold


class Communicator:
    """Messages go over gloo on the CPU, so that asking "should we stop?" never makes a GPU wait."""

    def __init__(self, context: RankContext, device: torch.device) -> None:
        self.rank, self.size = context.rank, context.ranks
        self.is_main = self.rank == 0
        if self.size > 1:
            backend = "nccl" if device.type == "cuda" else "gloo"
            method, store = (
                (context.rendezvous, None)
                if isinstance(context.rendezvous, str)
                else (None, self._meet(context.rendezvous))
            )
            distributed.init_process_group(backend, method, _PATIENCE, self.size, self.rank, store)
            self._messages: Any = distributed.new_group(backend="gloo", timeout=_PATIENCE)

    def _meet(self, rendezvous: Rendezvous) -> distributed.Store:
        if not self.is_main:
            return distributed.TCPStore(*rendezvous.find(), timeout=_PATIENCE)
        store = distributed.TCPStore("127.0.0.1", 0, is_master=True, timeout=_PATIENCE, wait_for_workers=False)
        rendezvous.announce(store.port)
        return store

    def leave(self) -> None:
        """Wait until every rank is done, so that none sees another vanish."""
        if self.size > 1:
            self.any(False)
            distributed.destroy_process_group()

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raised it. Also a barrier."""
        if self.size == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.int32)
        distributed.all_reduce(votes, group=self._messages)
        return [bool(vote) for vote in votes.tolist()]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in order of rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value, group=self._messages)
        return values

    def from_main(self, compute: Callable[[], T]) -> T:
        """Rank 0 computes; every rank gets the result, or the same UserError."""
        if self.size == 1:
            return compute()
        box: list[Any] = [None]
        if self.is_main:
            try:
                box[0] = compute()
            except UserError as error:
                box[0] = error
        distributed.broadcast_object_list(box, 0, group=self._messages)
        if isinstance(box[0], UserError):
            raise box[0]
        return box[0]

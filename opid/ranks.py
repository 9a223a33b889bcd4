"""One program on every rank. Each function here is also right for a single process, so no caller has two paths."""

import asyncio
import atexit
import functools
import os
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from opid.errors import OpidError

if TYPE_CHECKING:
    import torch  # imported where it is used, so that commands which load no model start at once


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def device() -> "torch.device":
    import torch

    return torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")


def join() -> None:
    """Meet the other ranks. Without a launcher, be a world of one, which DeepSpeed needs too."""
    import torch
    import torch.distributed as dist

    if dist.is_initialized():
        return
    if cuda := torch.cuda.is_available():
        torch.cuda.set_device(device())
    alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    launched = "MASTER_ADDR" in os.environ and count() > 1
    dist.init_process_group("nccl" if cuda else "gloo", **({} if launched else alone))


@functools.cache
def _patient_group() -> Any:
    # One rank's analyzer may outlast the default time-out. A dead rank still shows at once, as a closed socket.
    import torch.distributed as dist

    join()
    atexit.register(_leave)
    return dist.new_group(backend="gloo", timeout=timedelta(days=1))


def _leave() -> None:
    """End the group's threads. One that frees its last tensor while Python shuts down aborts a finished job."""
    import torch.distributed as dist

    if dist.is_initialized():  # NCCL's groups are left alone: ending one may wait for a rank that has died
        dist.destroy_process_group(_patient_group())
    _patient_group.cache_clear()


def gather[Item](value: Item) -> list[Item]:
    """Every rank's value, on every rank."""
    if count() == 1:
        return [value]
    import torch.distributed as dist

    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value, group=_patient_group())
    return values


def _agree(outcome: Any) -> list[Any]:
    """Gather outcomes, so that an error on one rank stops all of them at the same place."""
    outcomes = gather(outcome)
    for error in outcomes:
        if isinstance(error, BaseException):
            raise error
    return outcomes


def on_main[Result](work: Callable[[], Result]) -> Result:
    """Run `work` on rank 0 alone, and give its result to all."""
    try:
        outcome: Any = work() if rank() == 0 else None
    except (OpidError, OSError) as error:
        outcome = error
    return _agree(outcome)[0]


async def share_out[Item, Result](work: Callable[[Item], Awaitable[Result]], items: Sequence[Item]) -> list[Result]:
    """`work` on every item, dealt round the ranks and concurrent within each. All ranks get all results, in order."""
    jobs = [asyncio.ensure_future(work(item)) for item in items[rank() :: count()]]
    try:
        outcome: Any = await asyncio.gather(*jobs)
    except (OpidError, asyncio.CancelledError) as error:
        outcome = error
        for job in jobs:
            job.cancel()
    shares = _agree(outcome)
    return [shares[place % count()][place // count()] for place in range(len(items))]

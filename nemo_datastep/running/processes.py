"""Fit a layout to the processes of a run, and end its groups."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta

import torch.distributed as dist

from nemo_datastep.errors import LayoutError
from nemo_datastep.topology import Topology

TIMEOUT = timedelta(minutes=30)


def fit_topology(world_size: int, tp: int, pp: int, cp: int, dp: int | None, vp: int, ep: int) -> Topology:
    """The layout on `world_size` processes. Without `dp`, data parallelism takes what is left."""
    topology = Topology(tp, pp, cp, 1 if dp is None else dp, vp)
    need = topology.world_size
    if world_size % need or (dp is not None and world_size != need):
        sizes = f"tp={tp} x pp={pp} x cp={cp}" + ("" if dp is None else f" x dp={dp}")
        raise LayoutError(
            f"{sizes} needs {'a multiple of ' if dp is None else ''}{need} processes, and this run has "
            f"{world_size}. Change the layout, or the number of devices or nodes."
        )
    fitted = Topology(tp, pp, cp, world_size // (tp * pp * cp), vp, ep=ep)
    if fitted.dp * cp % ep:
        raise LayoutError(f"ep={ep} adds no processes, so it must divide dp={fitted.dp} x cp={cp}. Pass dp={ep}.")
    return fitted


def has_ended(group: dist.ProcessGroup) -> bool:
    try:
        dist.get_backend(group)
    except ValueError:  # torch no longer knows it.
        return True
    return False


def end_groups(groups: Iterable[dist.ProcessGroup]) -> None:
    """All their ranks must call. A group's threads end once nothing holds it any more."""
    for group in groups:
        if not has_ended(group):
            dist.destroy_process_group(group)

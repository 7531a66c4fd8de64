"""Where the data goes on: after a checkpoint, and when the same Trainer fits again."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import NamedTuple

import lightning.pytorch as pl
from torch import Tensor

from nemo_datastep.checkpoints.files import KEY, Checkpoint
from nemo_datastep.errors import ResumeError
from nemo_datastep.feed import fingerprint
from nemo_datastep.feed.building import cannot_restart
from nemo_datastep.feed.feed import Feed, current, merged
from nemo_datastep.feed.loaders import Loader
from nemo_datastep.feed.source import Shard
from nemo_datastep.feed.staged import StagedLoader
from nemo_datastep.feed.steps import TrainStep
from nemo_datastep.feed.world import World
from nemo_datastep.lightning.internals import counters, setting_up
from nemo_datastep.lightning.loader import Progress, TrainLoader, training_feed

log = logging.getLogger("nemo_datastep")


def gathered(progress: Progress | None, metrics: dict[str, Tensor], world: World) -> Checkpoint:
    """The run's part of what goes under `KEY`. It is whole on rank 0."""
    own = progress.feed if progress and world.speaks_for_replica else None
    feeds = [feed for feed in world.gather_on_first(own) if feed is not None]
    return {
        "metrics": {name: value.cpu() for name, value in metrics.items() if isinstance(value, Tensor)},
        "data": progress and {**vars(progress), "feed": merged(feeds) if feeds else None},
    }


def resume_progress(checkpoint: Checkpoint, dp_rank: int, resume_data: bool) -> Progress:
    """Where the data stands, with Lightning's loop counters in `checkpoint` set to match."""
    data = checkpoint[KEY]["data"] or {"epoch": checkpoint["epoch"], "feed": None}
    if (feed := data["feed"] if resume_data else None) and dp_rank:
        # The ranks' counts are added up, and data that all ranks divide is the first rank's to recognise.
        feed = current(feed)
        feed = feed | {"consumed": {}, "fingerprints": fingerprint.of_own_data(feed["fingerprints"])}
    progress = Progress(checkpoint["global_step"], data["epoch"], data["steps_in_epoch"] if feed else 0, feed)
    counters.set_counters(checkpoint, progress.step, progress.epoch, progress.steps_in_epoch)
    return progress


def at_the_start(resumed: Progress | None, loader: Loader, checks_same_data: bool, trainer: pl.Trainer) -> Progress:
    """For a run's first loader: where its checkpoint stood, or else the beginning of the epoch."""
    at = resumed or Progress(trainer.global_step, trainer.current_epoch)
    is_staged = isinstance(loader, StagedLoader)
    brings_new_data = not is_staged and not at.steps_in_epoch and setting_up.reloads_at(trainer, at.epoch)
    takes_any_data = brings_new_data or not checks_same_data
    if takes_any_data and at.feed is not None:
        return replace(at, feed=current(at.feed) | {"fingerprints": {}})
    return at


def after_reloading(before: TrainLoader, loader: Loader, trainer: pl.Trainer) -> Progress:
    """For a loader that takes the place of another within one run."""
    if not before.is_used:  # `estimated_stepping_batches` has built it early.
        return before.progress
    # This is `reload_dataloaders_every_n_epochs`, across which only stages go on.
    feed = before.progress.feed if isinstance(loader, StagedLoader) else None
    return Progress(before.progress.step, trainer.current_epoch, feed=feed)


def with_the_data_as_it_is_now(at: Progress, feed: Feed) -> Progress:
    if at.feed is None or not (changed := feed.changed_fingerprints()):
        return at
    state = current(at.feed)
    return replace(at, feed=state | {"fingerprints": state["fingerprints"] | changed})


class GoingOn(NamedTuple):
    """The feed stands after `unread`, the steps that the fit before had read and not trained on."""

    at: Progress
    feed: Feed
    unread: list[TrainStep]


def after_earlier_fit(
    earlier: TrainLoader, loader: Loader, shard: Shard, microbatches: object, world: World, trainer: pl.Trainer
) -> GoingOn | None:
    """Where the Trainer's last fit stopped, with Lightning's counters set to match. `None` if this is other data."""
    at, is_same_object = earlier.progress, loader is earlier.loader
    if at.step != trainer.global_step:
        return None
    if earlier.feed.has_epochs and not at.steps_in_epoch:
        at = replace(at, feed=None)  # The next epoch needs no position.
    if cannot_restart(loader):  # It cannot go back over what was read ahead, or be looked at and put back.
        going_on = GoingOn(at, earlier.feed, earlier.unread) if is_same_object else None
    else:
        try:
            going_on = GoingOn(at, _fitting_feed(loader, at, earlier.feed, shard, microbatches, world), [])
        except ResumeError:
            if is_same_object and isinstance(loader, StagedLoader):
                raise
            going_on = None
    if going_on is not None:
        counters.go_back_to(trainer, at.step, at.epoch, at.steps_in_epoch)
    elif world.is_first:
        log.info("This is not the data that the last fit stopped in, so it and the optimizer begin anew.")
    return going_on


def _fitting_feed(
    loader: Loader, at: Progress, earlier: Feed, shard: Shard, microbatches: object, world: World
) -> Feed:
    """It raises a `ResumeError` for other data. A stream may be read forward to find out, which takes long."""
    error = None
    with world.patiently():
        try:
            feed = training_feed(loader, at, shard, microbatches)
            if at.feed is not None:
                feed.open()
            elif feed.has_epochs and not feed.has_the_data_of(earlier):
                raise ResumeError("This is other data.")
        except Exception as raised:
            error = raised
    world.agree(error)
    return feed

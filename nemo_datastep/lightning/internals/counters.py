"""Read and set Lightning's counts of steps and epochs."""

from __future__ import annotations

from nemo_datastep.lightning.internals import Private, Trainer


def set_epoch_length(trainer: Trainer, steps: int) -> None:
    """Lightning measures the training loader once."""
    trainer.fit_loop.max_batches = steps
    if isinstance(trainer.val_check_interval, float):
        trainer.val_check_batch = max(1, int(steps * trainer.val_check_interval))
    elif isinstance(trainer.val_check_interval, int) and trainer.check_val_every_n_epoch is not None:
        trainer.val_check_batch = min(trainer.val_check_interval, steps)


def set_last_batch(trainer: Trainer, is_last: bool) -> None:
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = is_last


def batches_begun(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.total.ready


def batches_processed(trainer: Trainer) -> int:
    """A step counts here once its update has been made and counted."""
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed


def go_back_to(trainer: Trainer, step: int, epoch: int, steps_in_epoch: int) -> None:
    """Set the live counters as a resume from that place would."""
    loop = trainer.fit_loop.state_dict()
    set_counters({"loops": {"fit_loop": loop}}, step, epoch, steps_in_epoch)
    trainer.fit_loop.load_state_dict(loop)


def set_counters(checkpoint: Private, step: int, epoch: int, steps_in_epoch: int) -> None:
    """Lightning's depend on the hook that saved them: a run that max_steps stopped records its epoch as finished."""

    def counts(number: int, begun: int = 0) -> dict[str, int]:
        return {"ready": number + begun, "started": number + begun, "processed": number, "completed": number}

    def batches(total: int, current: int) -> dict[str, object]:
        return {"total": counts(total), "current": counts(current), "is_last_batch": False}

    loop = checkpoint["loops"]["fit_loop"]
    loop["epoch_progress"] = dict.fromkeys(("total", "current"), counts(epoch, bool(steps_in_epoch)))
    loop["epoch_loop.batch_progress"] = batches(step, steps_in_epoch)
    loop["epoch_loop.val_loop.batch_progress"] = batches(0, 0)
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step

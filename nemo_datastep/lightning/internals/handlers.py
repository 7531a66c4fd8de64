"""Lightning's signal handlers."""

from __future__ import annotations

from collections.abc import Callable

from nemo_datastep.lightning.internals import Trainer

Handler = Callable[[int, object], None]


def take_over_signals(trainer: Trainer, on_requeue: Handler, on_sigterm: Handler, then: Callable[[], None]) -> None:
    """Have Lightning register these handlers in place of its own, and call `then` when it has."""
    connector = trainer._signal_connector

    def register() -> None:
        type(connector).register_signal_handlers(connector)
        then()

    vars(connector).update(
        _slurm_sigusr_handler_fn=on_requeue, _sigterm_notifier_fn=on_sigterm, register_signal_handlers=register
    )


def save_and_requeue(trainer: Trainer, number: int) -> None:
    type(trainer._signal_connector)._slurm_sigusr_handler_fn(trainer._signal_connector, number, None)


def note_sigterm(trainer: Trainer) -> None:
    trainer._signal_connector.received_sigterm = True

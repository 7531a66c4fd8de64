"""How a stage learns the shape of what it is sent: from the other's host, or not at all where all shapes agree."""

from __future__ import annotations

from contextlib import AbstractContextManager
from unittest.mock import patch

from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from torch import Tensor

from nemo_datastep import live
from nemo_datastep.errors import LayoutError
from nemo_datastep.feed.world import World
from nemo_datastep.megatron.adapt import ASKED_VARIABLE
from nemo_datastep.megatron.chunks import Chunk, has_standalone_mtp
from nemo_datastep.running.microbatches import Prepared

Shape = tuple[int, int]  # the length before the cut, and the rows that the model sees

# With two stages the next one is also the previous one, so messages are told apart by their direction.
_FORWARD, _BACKWARD = 1, 2
_AXES = 3


def told_by_the_hosts(world: World) -> AbstractContextManager[object]:
    """megatron-core sends shapes through the GPUs, so the host waits for its device in every microbatch.

    This takes the place of a private method, which is the same from 0.15 to 0.21.
    """

    def exchange(
        link: P2PCommunicator, to_next: Tensor | None, to_previous: Tensor | None, from_previous: bool, from_next: bool
    ) -> tuple[list[int], list[int]]:
        sent = []
        if to_next is not None:
            sent.append(world.send_numbers(to_next.shape, link.next_rank, _FORWARD))
        if to_previous is not None:
            sent.append(world.send_numbers(to_previous.shape, link.prev_rank, _BACKWARD))
        of_previous = world.receive_numbers(_AXES, link.prev_rank, _FORWARD) if from_previous else []
        of_next = world.receive_numbers(_AXES, link.next_rank, _BACKWARD) if from_next else []
        for sending in sent:
            sending.wait()
        return of_previous, of_next

    return patch.object(P2PCommunicator, "_communicate_shapes", exchange)


class PipelineShapes:
    """Shapes are fixed only for a forward step that has always run `gpt_forward_step` on its batch as it came."""

    def __init__(self, chunk: Chunk) -> None:
        self._config = chunk.config
        varies = getattr(self._config, ASKED_VARIABLE) or has_standalone_mtp(self._config)
        self._is_plain: bool | None = False if varies else None  # None until a step has run
        self.fixed: Shape | None = None

    def proposal(self, prepared: Prepared) -> list[int]:
        """Numbers whose maxima over all ranks tell whether one shape will do."""
        shapes = {_shape_of(scope) for scope in prepared.scopes}
        shape = shapes.pop() if len(shapes) == 1 and self._is_plain else None
        length, rows = shape or (0, 0)
        return [length, -length, rows, -rows]

    def settle(self, maxima: list[int], idles: bool) -> None:
        length, least_length, rows, least_rows = maxima
        self.fixed = (length, rows) if length == -least_length > 0 and rows == -least_rows and not idles else None

    def see(self, scope: live.Scope, output: Tensor) -> None:
        """Learn from what a stage is about to send. The last sends nothing, so it has no objection."""
        if scope.rank.is_last:
            self._is_plain = self._is_plain is not False
            return
        size, (length, rows) = scope.rank.topology, _shape_of(scope) or (0, 0)
        expected = length // size.cp // (size.tp if size.sequence_parallel else 1), rows, self._config.hidden_size
        if self.fixed and output.shape != expected:
            raise LayoutError(
                f"The forward step returned {list(output.shape)}, and the next stage waits for {list(expected)}, "
                "since it never changed a batch's shape before. Pass variable_seq_lengths=True to "
                "transformer_config(...), or change the shape in the data step."
            )
        plain = any(scope.running is known.part for known in (scope.carried or ())[:1]) and output.shape == expected
        self._is_plain = plain and self._is_plain is not False


def _shape_of(scope: live.Scope) -> Shape | None:
    if not scope.carried or not (part := scope.carried[0].part).is_whole:
        return None
    rows, length = part.rows.shape
    if part.layout is not None:
        return int(part.layout.padded.sum()), 1 if part.layout.packed else rows
    if scope.rank.topology.cp > 1:  # the model cuts for itself
        return None
    return (rows * length, 1) if part.documents else (length, rows)

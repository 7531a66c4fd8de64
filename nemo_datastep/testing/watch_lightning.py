"""Find the training batches of a Lightning script, run as one rank of a world that does not exist."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from wrapt import register_post_import_hook, wrap_function_wrapper

from nemo_datastep.lightning.internals import PACKAGES, stock
from nemo_datastep.testing.captured import Request
from nemo_datastep.testing.found import Finish, Found, ModelFacts, take
from nemo_datastep.testing.placeholders import AllOnMeta, Placeholder, on_meta_device
from nemo_datastep.testing.watch_loaders import wrap_on_import

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


def install(request: Request, finish: Finish, on_trainer: Callable[[], None]) -> None:
    for package in PACKAGES:
        register_post_import_hook(lambda pl: _Watch(pl, request, finish, on_trainer), package)
    wrap_on_import("nemo_datastep.megatron.pretrained", "load_pretrained", _load_no_weights)
    wrap_on_import("nemo_datastep.transformers.loading", "load_sharded", _load_no_weights)


class _Watch:
    def __init__(self, pl: ModuleType, request: Request, finish: Finish, on_trainer: Callable[[], None]) -> None:
        self._pl, self._request, self._finish, self._on_trainer = pl, request, finish, on_trainer
        self._dp_size = 1
        wrap_function_wrapper(pl.Trainer, "__init__", self._build_trainer)
        stock.stop_before_training(pl, self._first_stock_step)

    def _build_trainer(
        self, original: Callable[..., None], trainer: Trainer, args: tuple, options: dict[str, Any]
    ) -> None:
        self._on_trainer()
        strategy = options.get("strategy")
        ours = isinstance(strategy, getattr(sys.modules.get("nemo_datastep.lightning.stepping"), "StepStrategy", ()))
        replica = strategy.topology.tp * strategy.topology.pp * strategy.topology.cp if ours else 1  # type: ignore[union-attr]
        world = _world_size(options, strategy.topology.world_size if ours else 1)  # type: ignore[union-attr]
        self._dp_size, dp_rank = max(world // replica, 1), self._request.dp_rank
        if not 0 <= dp_rank < self._dp_size:
            self._finish(f"has {self._dp_size} DP rank(s), so there is no DP rank {dp_rank}.")
        plugins = options.get("plugins") or []
        environments = importlib.import_module(f"{self._pl.__name__}.plugins.environments")
        plugins = [
            p
            for p in (plugins if isinstance(plugins, list) else [plugins])
            if not isinstance(p, environments.ClusterEnvironment)
        ]
        distributed = ours or world > 1 or (strategy not in (None, "auto") and "single" not in str(strategy).lower())
        if distributed:
            rank = dp_rank * (strategy.topology.tp * strategy.topology.cp if ours else 1)  # type: ignore[union-attr]
            plugins.append(_lone_node(environments, rank, world))
        if ours:
            self._take_over(strategy, trainer)
        else:
            strategy = self._pl.strategies.DDPStrategy() if distributed else "auto"
        if distributed:
            vars(strategy).update(broadcast=lambda value, src=0: value, configure_ddp=lambda: None)
        has_logger = options.get("logger", True) is not False
        quiet = {"logger": has_logger and self._pl.loggers.logger.DummyLogger(), "num_sanity_val_steps": 0}
        place = {"accelerator": "cpu", "devices": 1, "num_nodes": world, "strategy": strategy, "plugins": plugins}
        original(*args, **options | place | quiet)

    def _first_stock_step(self, trainer: Any, fetcher: Any) -> NoReturn:
        module = trainer.lightning_module
        items = next(fetcher) if "dataloader_iter" in inspect.signature(module.training_step).parameters else fetcher
        # Not iter(items): that would start the loader again, with another shuffle.
        batches = take((item[0] for item in iter(items.__next__, None)), self._request.batches, self._finish)
        if (key := self._request.loader) is not None:
            loaders = trainer.train_dataloader
            keys = list(loaders) if isinstance(loaders, dict) else []
            keys += range(len(loaders)) if isinstance(loaders, (list, tuple)) else []
            if key not in keys:
                self._finish(f"has no training loader {key!r}; it has {keys or 'just one'}.")
            batches = [batch[key] for batch in batches]  # type: ignore[index]
        facts = ModelFacts.of(module)
        self._finish(Found(batches, "Lightning's training loader", look_at_model=lambda: facts, in_lightning=True))

    def _take_over(self, strategy: Any, trainer: Trainer) -> None:
        """Build no model: take the batches where the strategy would set the model up."""

        def setup(_: Trainer) -> NoReturn:
            if self._request.loader is not None:
                self._finish("has just one training loader, so there is none to pick.")
            batches = take(_microbatches(trainer), self._request.batches, self._finish)
            look = functools.partial(_configure_without_weights, trainer.lightning_module)
            source = type(strategy).__name__
            self._finish(
                Found(batches, source, strategy.topology, look, strategy.checks, True, strategy.reuse_example_batch)
            )

        vars(strategy).update(setup=setup, load_model_state_dict=lambda *_, **__: None)
        vars(trainer).update(dict.fromkeys(("validate", "test", "predict"), lambda *_, **__: [{}]))
        stock.build_no_model(self._pl)


def _configure_without_weights(module: LightningModule) -> ModelFacts:
    """`configure_model` knows the vocabulary, and may set the data step. On the meta device it allocates nothing."""
    from nemo_datastep.lightning.options import data_step_of

    def from_pretrained(_: object, owner: type, args: tuple, options: dict[str, object]) -> nn.Module:
        return on_meta_device(owner, args[0], options)

    wrap_on_import("transformers.modeling_utils", "PreTrainedModel.from_pretrained", from_pretrained)
    failure = None
    try:
        with torch.device("meta"), AllOnMeta():
            module.configure_model()
    except Exception as error:
        failure = f"{type(error).__name__}: {str(error)[:100]}"
    return ModelFacts.of(module)._replace(data_step=data_step_of(module), failure=failure)


def _load_no_weights(
    original: Callable[..., nn.Module], _: object, args: tuple, kwargs: dict[str, object]
) -> nn.Module:
    from transformers import AutoConfig

    if torch.get_default_device().type != "meta":
        return original(*args, **kwargs)
    model = Placeholder()
    model.config = AutoConfig.from_pretrained(args[0] if args else kwargs["name_or_folder"], trust_remote_code=False)
    return model


def _microbatches(trainer: Any) -> Iterator[object]:
    trainer.fit_loop.setup_data()
    loader = trainer.train_dataloader
    if not hasattr(loader, "reader"):
        trainer.strategy.batch_to_device(loader)  # it refuses
    while loader.has_step():
        if (step := loader.reader.peek(0)).error is not None:
            raise step.error
        yield from () if step.is_skipped else step.batches
        loader.take(loader.foresees_more())


def _world_size(options: dict[str, Any], by_default: int) -> int:
    devices, nodes = options.get("devices", "auto"), options.get("num_nodes", 1)
    if isinstance(devices, str) and devices != "auto":
        devices = devices.strip(",").split(",") if "," in devices else int(devices)
    if devices in ("auto", -1):
        return max(by_default, nodes)
    return nodes * (devices if isinstance(devices, int) else len(devices))


def _lone_node(environments: ModuleType, rank: int, world: int) -> object:
    """Every rank counts as a node with one device. Torch's fake backend makes their collectives return at once."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    class LoneNode(environments.LightningEnvironment):  # type: ignore[name-defined]
        creates_processes_externally = True

        def node_rank(self) -> int:
            return rank

    if not dist.is_initialized():
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
    return LoneNode()

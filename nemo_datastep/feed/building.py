"""Turn what a user gave into sources, and release them."""

from __future__ import annotations

import dataclasses
import gc
import itertools
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from torch.utils.data import IterableDataset

from nemo_datastep.feed.indexed import Indexed
from nemo_datastep.feed.loaders import Loader, is_plain
from nemo_datastep.feed.randomness import OwnRandomness, mix
from nemo_datastep.feed.rotation import Rotation
from nemo_datastep.feed.source import Shard, Source
from nemo_datastep.feed.stream import Stream

_OBJECTS_SEARCHED = 10_000


class InTurn:
    """Loaders that are to be read in turn, by name."""

    def __init__(self, loaders: dict[str, Loader]) -> None:
        self.loaders = loaders


class MakesSource:
    """A loader that brings a source of its own, which plans whole steps."""

    rows_per_step: int | None = None  # where the user has fixed them

    def source(self, name: str, shard: Shard) -> Source:
        raise NotImplementedError


def leaves_of(loader: Loader) -> list[Loader]:
    return (
        [leaf for one in loader.loaders.values() for leaf in leaves_of(one)] if isinstance(loader, InTurn) else [loader]
    )


def check_loader(loader: Loader, owner: str) -> None:
    readable = isinstance(loader, Iterable) or hasattr(loader, "__getitem__") or callable(loader)
    if not readable or isinstance(loader, (Mapping, str)):
        raise TypeError(f"{owner} needs an iterable of batches or a function that builds one, not {loader!r}.")


def cannot_restart(loader: Loader) -> bool:
    return any(isinstance(leaf, Iterator) for leaf in leaves_of(loader))


class Builder:
    """A loader keeps the name of its first use, and with it its position."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self._names: dict[object, str] = {}
        self._kept: dict[str, Source] = {}
        self._built: list[weakref.ref[object]] = []

    @property
    def held_sources(self) -> list[Source]:
        """Those of the loaders that the user holds, which outlast their stages."""
        return list(self._kept.values())

    def introduce(self, loader: Loader, name: str) -> list[str]:
        """Name a loader that the user holds, and its members, without building anything."""
        names = [self._names.setdefault(_identity(loader), name)]
        for key, member in loader.loaders.items() if isinstance(loader, InTurn) else ():
            names += self.introduce(member, f"{names[0]}/{key}")
        return names

    def build(self, loader: Loader, name: str) -> Source:
        is_held = _identity(loader) in self._names
        name = self._names.get(_identity(loader), name)
        shard = dataclasses.replace(self.shard, seed=mix(self.shard.seed, name))  # no two sources draw alike
        if isinstance(loader, InTurn):
            return Rotation([self.build(one, f"{name}/{key}") for key, one in loader.loaders.items()], name, shard)
        if name in self._kept:  # it remembers how far an iterator has gone
            return self._kept[name]

        def call() -> Loader:
            with OwnRandomness(shard.seed, watched=False):
                built = loader()
            check_loader(built, f"What the function for '{name}' returned")
            return built

        is_factory = isinstance(loader, type) or (callable(loader) and not isinstance(loader, Iterable))
        built = call() if is_factory else loader
        if is_factory and (isinstance(built, InTurn) or _identity(built) in self._names):
            return self.build(built, name)
        source: Source
        if isinstance(built, MakesSource):
            source = built.source(name, shard)
        elif is_plain(built) and not isinstance(built.dataset, IterableDataset):
            source = Indexed(built, name, shard)
        else:
            source = Stream(built, name, shard, call if is_factory else None)
        if is_held and not is_factory:
            self._kept[name] = source
        else:
            with suppress(TypeError):  # a list has no weak reference
                self._built.append(weakref.ref(getattr(built, "dataset", built)))
        return source

    def free_memory(self) -> None:
        """A full collection takes long, so it is run only for data that a reference cycle keeps alive."""
        built, self._built = self._built, []
        if any(_refers_to_itself(reference()) for reference in built):
            gc.collect()


def _identity(loader: Loader) -> object:
    # `self.make_loader` is a new object at every mention, but all of them are equal.
    return (id(loader.__self__), loader.__name__) if hasattr(loader, "__self__") else id(loader)


def _refers_to_itself(data: object) -> bool:
    found, seen = [data], {id(data)}
    for holder in itertools.islice(found, _OBJECTS_SEARCHED):
        held = holder.__closure__ or () if isinstance(holder, types.FunctionType) else gc.get_referents(holder)
        for value in held[: _OBJECTS_SEARCHED // 10]:
            if value is data:
                return True
            if id(value) not in seen and gc.is_tracked(value) and not isinstance(value, (type, types.ModuleType)):
                seen.add(id(value))
                found.append(value)
    return False

"""Work that may fail on one process must fail on all, or the others would wait for it for ever."""

from collections.abc import Callable, Mapping
from typing import TypeVar, cast

from .distributed import World
from .errors import RewardError, UsageError

T = TypeVar("T")


def together(world: World, work: Callable[[], T]) -> list[T]:
    """Every process's result of `work`, by rank. If it raises on any, it raises on all."""
    try:
        result = work()
    except Exception as error:
        world.gather_objects(_described(error))
        raise
    outcomes = world.gather_objects((None, result))
    for failure, message in outcomes:
        if failure is not None:
            raise failure(message)
    return [result for _, result in outcomes]


def on_main(world: World, work: Callable[[], T]) -> T:
    """The main process does `work`; all get its result or its failure."""
    return cast(T, together(world, work if world.is_main else lambda: None)[0])


def on_each(world: World, read: Callable[[], T]) -> T:
    """Each process keeps what it has read for itself. If one can't, as on a machine without the file, all say which."""
    try:
        result = read()
    except Exception as error:
        world.gather_objects(_described(error))
        raise
    for rank, failure in enumerate(world.gather_objects(None)):
        if failure is not None:
            kind, message = failure
            raise kind(f"process {rank} can't start (each needs its own model, data, code and memory): {message}")
    return result


def check_same(world: World, value: object, what: str) -> None:
    """Each machine has its own copy of what it reads, which may be another."""
    values = world.gather_objects(value)
    for rank, other in enumerate(values):
        if other != values[0]:
            raise UsageError(f"process {rank} has other {what} than process 0: give every process the same")


def check_same_settings(world: World, settings: Mapping[str, object]) -> None:
    """Each machine reads its own copy of a recipe, too."""
    first, *others = world.gather_objects(settings)
    for rank, other in enumerate(others, 1):
        for name, value in first.items():
            if other[name] != value:
                raise UsageError(
                    f"process {rank} has {name} = {other[name]!r}, and process 0 has {value!r}:"
                    " give every process the same"
                )


def _described(error: Exception) -> tuple[type[Exception], str]:
    """Only the kind and the text travel: an arbitrary exception may not pickle."""
    kind = next((kind for kind in (RewardError, UsageError) if isinstance(error, kind)), RuntimeError)
    return kind, repr(error) if kind is RuntimeError else str(error)

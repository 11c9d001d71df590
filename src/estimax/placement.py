"""Where work runs: on the host's CPU, unless there is a card and enough work to fill it.

Each operation on a card costs microseconds however small it is, so a small fit or posterior runs
many times slower there. A caller's own `jax.default_device` overrules all of this.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import jax
from jax.extend.backend import backends

FILLS_A_CARD = 2**20  # numbers in one evaluation, to outweigh a card's fixed costs
_GIB = 2**30
MOST_SCALE = 64  # keeps the data of one chunk under about 2 GB

_OUR_CHOICE: ContextVar[Sequence[jax.Device]] = ContextVar("our choice", default=())


def cards() -> list[jax.Device]:
    """This machine's accelerators."""
    return [device for device in jax.local_devices() if device.platform != "cpu"]


def devices() -> Sequence[jax.Device]:
    """Those that the present work may use."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)
    return _OUR_CHOICE.get() if _is_our_choice() else [chosen]


def on_cpu() -> bool:
    return devices()[0] not in cards()


def is_on_card(values: object) -> bool:
    is_concrete = isinstance(values, jax.Array) and not isinstance(values, jax.core.Tracer)
    return is_concrete and not values.devices().isdisjoint(cards())  # type: ignore[attr-defined]


def card_memory() -> int:
    """The bytes that JAX may use on the smallest card."""
    return min((card.memory_stats() or {}).get("bytes_limit", 8 * _GIB) for card in cards())


def card_scale() -> int:
    """How many times a core's share of work a card can take in one call: about one for each GiB."""
    return min(2 ** round(math.log2(max(card_memory() / _GIB, 1))), MOST_SCALE)


def on_host() -> AbstractContextManager[None]:
    """Where every verb begins, unless a device has been chosen already."""
    if jax.default_device.value is None and cards() and "cpu" in backends():
        return _running_on(jax.local_devices(backend="cpu")[:1])
    return nullcontext()


def placed_for(numbers: int) -> AbstractContextManager[None]:
    """Move from the host to the cards, if one evaluation has enough `numbers` for that."""
    if numbers >= FILLS_A_CARD and _is_our_choice() and on_cpu():
        return _running_on(cards())
    return nullcontext()


def brought[T](arrays: T) -> T:
    """JAX runs a kernel where its arguments lie, so bring any from elsewhere to this device."""
    here = devices()[0]

    def bring(array: object) -> object:
        is_elsewhere = is_on_card(array) and array.devices() != {here}  # type: ignore[attr-defined]
        return jax.device_put(array, here) if is_elsewhere else array

    return jax.tree.map(bring, arrays) if cards() else arrays


def _is_our_choice() -> bool:
    return jax.default_device.value in _OUR_CHOICE.get()[:1]


@contextmanager
def _running_on(places: Sequence[jax.Device]) -> Iterator[None]:
    with _OUR_CHOICE.set(places), jax.default_device(places[0]):
        yield

"""Running a transformers model's recurrent modules on states that the KV cache holds.

The rest of the model takes a batch as one sequence. A recurrent module cannot, so it is called once
for each run of a sequence's rows, with a transformers cache that holds that sequence's state.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from tokenmill_config import ConfigError
from tokenmill_worker.cache.layout import StateSpec
from tokenmill_worker.ops.batch import NO_STATE, PREVIOUS_ROW, LayerState

RECURRENT_LAYER_TYPES = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}

# About one layer's block of keys and values, because a page is as wide as the widest of them all.
_PIECE_BYTES = 32 << 10
# Relative to the norm of a module's output.
_MAX_ERROR = 0.1


class Run(NamedTuple):
    """Consecutive rows of a sequence. States are named as in `LayerState`."""

    rows: slice
    source: int = NO_STATE
    targets: frozenset[int] = frozenset()
    """The states to write after the last row."""


def cut_into_runs(states: Tensor) -> list[Run]:
    """`states` are a batch's three tables of states. A run ends wherever a state is written."""
    runs: list[Run] = []
    for row, (source, *written) in enumerate(states.T.tolist()):
        targets = frozenset(written) - {NO_STATE}
        if source == PREVIOUS_ROW and not runs[-1].targets:
            runs[-1] = Run(slice(runs[-1].rows.start, row + 1), runs[-1].source, targets)
        else:
            runs.append(Run(slice(row, row + 1), source, targets))
    return runs


class StoredStates(NamedTuple):
    """One module's states in the KV cache, for one batch."""

    layer: LayerState[Tensor]
    blocks: list[int]

    def views(self, state: int, sizes: Sequence[int]) -> list[Tensor]:
        memory, page_bytes, pieces, _ = self.layer
        starts = (at + self.blocks[state + entry] * page_bytes for entry, at in pieces.tolist())
        return [memory[start : start + size] for start, size in zip(starts, sizes, strict=True)]


class _Slot(NamedTuple):
    """Where a transformers cache keeps one tensor of a state."""

    holder: dict[int, Tensor]
    key: int


class RecurrentModule:
    """A module that keeps convolution or recurrent states in the cache that it is passed."""

    def __init__(self, module: nn.Module, keyword: str, cache: Any, slots: list[_Slot]) -> None:
        self.module, self._forward = module, module.forward
        self._cache_option, self._slots = {keyword: cache}, slots
        self._resumes_chunks = True
        self._shapes = [holder[key].to("meta") for holder, key in slots]
        self._sizes = [
            min(_PIECE_BYTES, tensor.nbytes - at)
            for tensor in self._shapes
            for at in range(0, tensor.nbytes, _PIECE_BYTES)
        ]

    @property
    def state(self) -> StateSpec:
        return StateSpec(tuple(self._sizes))

    def call(
        self,
        inputs: tuple[Any, ...],
        options: dict[str, Any],
        runs: Sequence[Run],
        stored: StoredStates | None = None,
    ) -> Any:
        """Run the module on each run in turn. `stored` is needed if they name any states."""
        count, outputs = runs[-1].rows.stop, []
        device = next(x for x in (*inputs, *options.values()) if torch.is_tensor(x)).device
        for rows, source, targets in runs:
            if source == NO_STATE:
                self._hold([torch.zeros_like(x, device=device) for x in self._shapes])
            elif source != PREVIOUS_ROW:
                assert stored, "A run reads a state."
                self._read(stored.views(source, self._sizes))
            step = rows.stop - rows.start if self._resumes_chunks or source == NO_STATE else 1
            for start in range(rows.start, rows.stop, step):
                cut = partial(_some_rows, rows=slice(start, start + step), count=count)
                own = {key: cut(value) for key, value in options.items()} | self._cache_option
                outputs.append(self._forward(*cut(inputs), **own))
            for target in targets:
                assert stored, "A run writes a state."
                self._write(stored.views(target, self._sizes))
        return _joined(outputs)

    def probe(self, inputs: tuple[Any, ...], options: dict[str, Any], rows: int) -> None:
        """Find out how the module goes on from a state. A lost one may hardly show in logits."""
        whole = _first(self._forward(*inputs, **options | dict.fromkeys(self._cache_option)))

        def reads(tensor: Tensor) -> bool:
            fills = ((x, torch.nan if x is tensor else 0) for x in self._shapes)
            self._hold([torch.full_like(x, fill, device=whole.device) for x, fill in fills])
            output = self.call(inputs, options, [Run(slice(0, rows), PREVIOUS_ROW)])
            return bool(_first(output).isnan().any())

        floats = [x for x in self._shapes if x.is_floating_point()]
        # transformers' Mamba-1 starts from zeros whenever it is given several tokens.
        self._resumes_chunks = all(map(reads, floats))
        runs = [Run(slice(0, 2)), Run(slice(2, 3), PREVIOUS_ROW), Run(slice(3, rows), PREVIOUS_ROW)]
        error = (_first(self.call(inputs, options, runs)) - whole).float().norm()
        if error > _MAX_ERROR * whole.float().norm() or not all(map(reads, floats)):
            raise ConfigError(
                f"{type(self.module).__name__} does not go on from the state in transformers' "
                "cache as it does within a whole sequence. It is not supported."
            )

    def _hold(self, tensors: Sequence[Tensor]) -> None:
        for (holder, key), tensor in zip(self._slots, tensors, strict=True):
            holder[key] = tensor

    def _read(self, views: list[Tensor]) -> None:
        parts = torch.split(torch.cat(views), [x.nbytes for x in self._shapes])
        pairs = zip(parts, self._shapes, strict=True)
        # A copy starts at an address that suits its type.
        self._hold([part.clone().view(x.dtype).view(x.shape) for part, x in pairs])

    def _write(self, views: list[Tensor]) -> None:
        tensors = (holder[key].flatten().view(torch.uint8) for holder, key in self._slots)
        pieces = (piece for tensor in tensors for piece in torch.split(tensor, _PIECE_BYTES))
        for view, piece in zip(views, pieces, strict=True):
            view.copy_(piece)


@torch.no_grad()
def find_recurrent_modules(model: nn.Module, run: Callable[[], Tensor]) -> list[RecurrentModule]:
    """`run` calls the model with a cache of its own making, and returns a row for each token.

    A state belongs to the innermost module during whose call it appears in that cache.
    """
    found: list[tuple[RecurrentModule, tuple[Any, ...], dict[str, Any]]] = []
    claimed: set[tuple[int, int]] = set()

    def note(module: nn.Module, inputs: tuple[Any, ...], options: dict[str, Any], _: Any) -> None:
        for keyword, cache in options.items():
            if isinstance(cache, transformers.Cache):
                slots = [own for own in _slots(cache) if (id(own.holder), own.key) not in claimed]
                claimed.update((id(holder), key) for holder, key in slots)
                if slots:
                    found.append((RecurrentModule(module, keyword, cache, slots), inputs, options))

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
        rows = len(run())
    for own, inputs, options in found:
        own.probe(inputs, options, rows)
    return [own for own, _, _ in found]


def _slots(cache: Any) -> list[_Slot]:
    kinds = "conv_states", "recurrent_states"
    holders = (getattr(layer, kind, {}) for layer in cache.layers for kind in kinds)
    return [_Slot(holder, key) for holder in holders for key in holder if holder[key] is not None]


def _some_rows(value: Any, rows: slice, count: int) -> Any:
    if type(value) is tuple:
        return tuple(_some_rows(own, rows, count) for own in value)
    return value[:, rows] if torch.is_tensor(value) and value.shape[:2] == (1, count) else value


def _joined(outputs: Sequence[Any]) -> Any:
    if isinstance(outputs[0], tuple):
        return tuple(map(_joined, zip(*outputs, strict=True)))
    return None if outputs[0] is None else torch.cat(list(outputs), dim=1)


def _first(output: Any) -> Tensor:
    first: Tensor = output[0] if isinstance(output, tuple) else output
    return first

"""The decoder that every family shares. `loader` builds its parts from a backend's operations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol

from tokenmill_worker.ops.interface import Attention, Batch, Linear, Tensor


class Network(Protocol[Tensor]):
    """A model's weights and forward pass: a `Decoder`, or the transformers backend's model."""

    def forward(self, attention: Sequence[Attention[Tensor]], batch: Batch[Tensor]) -> Tensor: ...

    @property
    def logits(self) -> Callable[[Tensor], Tensor] | None: ...


@dataclass(frozen=True)
class Layer(Generic[Tensor]):
    attention_norm: Callable[[Tensor], Tensor]
    qkv: Callable[[Tensor], Tensor]
    attention_output: Linear[Tensor]
    mlp_norm: Callable[[Tensor], Tensor]
    mlp: Linear[Tensor]


@dataclass(frozen=True)
class Decoder(Generic[Tensor]):
    enter: Callable[[Batch[Tensor]], Tensor]
    """The first layer's input: the tokens' embedding, or the previous stage's work."""
    layers: Sequence[Layer[Tensor]]
    leave: Callable[[Tensor], Tensor]
    logits: Callable[[Tensor], Tensor] | None
    """None on all but the last pipeline stage."""

    def forward(
        self, attention: Sequence[Attention[Tensor]], batch: Batch[Tensor], outputs: bool = True
    ) -> Tensor:
        """`attention` holds the KV cache, which on a GPU is sized after the weights are loaded.

        Without `outputs` it stops as soon as the cache is filled, and the result means nothing.
        """
        x = self.enter(batch)
        for layer, attend in zip(self.layers, attention, strict=True):
            attended = attend(layer.qkv(layer.attention_norm(x)), batch)
            if not outputs and layer is self.layers[-1]:
                return attended
            x = layer.attention_output(attended, residual=x)
            x = layer.mlp(layer.mlp_norm(x), residual=x)
        return self.leave(x)

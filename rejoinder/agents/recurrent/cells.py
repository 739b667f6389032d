"""Stacks of recurrent layers behind one interface, over packed tokens or one step at a time."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from rejoinder.agents import kernels
from rejoinder.agents.packing import Packing
from rejoinder.agents.products import linear
from rejoinder.agents.recurrent.gated import recur
from rejoinder.agents.recurrent.layers import Dropout
from rejoinder.agents.recurrent.sru import SRULayer
from rejoinder.errors import RejoinderError


class Stack(nn.Module, ABC):
    """Its state is [rows, vectors, width]: one vector a layer, or two for an LSTM."""

    def __init__(self, vectors: int) -> None:
        super().__init__()
        self.vectors = vectors

    def forward(self, inputs: Tensor, packing: Packing, state: Tensor | None = None) -> Tensor:
        """[tokens, width] -> [tokens, width]"""
        if state is None:
            state = inputs.new_zeros(len(packing.lengths), self.vectors, inputs.shape[1])
        return self.run(inputs, packing, state)

    @abstractmethod
    def run(self, inputs: Tensor, packing: Packing, state: Tensor) -> Tensor: ...

    @abstractmethod
    def step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, width] -> the outputs [rows, width] and the next state"""


class SRUStack(Stack):
    def __init__(self, width: int, layers: int, dropout: float) -> None:
        super().__init__(layers)
        self.layers = nn.ModuleList(SRULayer(width, dropout) for _ in range(layers))

    def run(self, inputs: Tensor, packing: Packing, state: Tensor) -> Tensor:
        for layer, first in zip(self.layers, state.index_select(0, packing.order).unbind(1), strict=True):
            inputs = layer(inputs, first, packing)
        return inputs

    def step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        memories = []
        for layer, memory in zip(self.layers, state.unbind(1), strict=True):
            inputs, memory = layer.step(inputs, memory)  # type: ignore[operator]
            memories.append(memory)
        return inputs, torch.stack(memories, 1)


class TorchStack(Stack):
    """A GRU or an LSTM: PyTorch's own on a GPU, and its weights in a faster loop on a CPU."""

    def __init__(self, kind: str, width: int, layers: int, dropout: float) -> None:
        super().__init__(layers * (2 if kind == "lstm" else 1))
        network = nn.LSTM if kind == "lstm" else nn.GRU
        self.network = network(width, width, layers, dropout=dropout if layers > 1 else 0)
        self.dropout = Dropout(dropout)

    def _call(self, inputs: Tensor, sizes: list[int], state: Tensor) -> tuple[Tensor, Tensor]:
        dtype = self.network.all_weights[0][0].dtype
        inputs, state = inputs.to(dtype), state.to(dtype)
        if kernels.applies("gates", inputs):
            return self._fused(inputs, sizes, state)
        state, paired = state.transpose(0, 1).contiguous(), isinstance(self.network, nn.LSTM)
        # cuDNN computes gradients only in training mode, which without dropout is the same function.
        dropout, training = self.network.dropout, self.training
        self.network.dropout, self.network.training = dropout * training, True
        with torch.autocast(inputs.device.type, enabled=False):
            packed = PackedSequence(inputs, torch.tensor(sizes))
            outputs, last = self.network(packed, state.chunk(2) if paired else state)
        self.network.dropout, self.network.training = dropout, training
        return outputs.data, (torch.cat(last) if paired else last).transpose(0, 1)

    def _fused(self, inputs: Tensor, sizes: list[int], state: Tensor) -> tuple[Tensor, Tensor]:
        """The state that this returns holds the first step's outputs, so only `step` may use it."""
        layers, outputs, cells = self.network.num_layers, [], []
        for layer, (from_input, from_last, input_bias, last_bias) in enumerate(self.network.all_weights):
            given = linear(self.dropout(inputs) if layer else inputs, from_input, input_bias)
            inputs, cell = recur(
                given, from_last, last_bias, state[:, layer], state[:, layer - layers], sizes
            )
            outputs.append(inputs[: sizes[0]])
            cells.append(cell)
        return inputs, torch.stack((outputs + cells)[: self.vectors], 1)

    def run(self, inputs: Tensor, packing: Packing, state: Tensor) -> Tensor:
        return self._call(inputs, packing.sizes, state.index_select(0, packing.order))[0]

    def step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return self._call(inputs, [len(inputs)], state)


class PackageStack(Stack):
    """The `sru` package, set to compute the same cell as ours. It takes padded batches."""

    def __init__(self, width: int, layers: int, dropout: float) -> None:
        super().__init__(layers)
        self.network = _package().SRU(
            width, width, layers, dropout=dropout, v1=True, use_tanh=True, rescale=False, layer_norm=True
        )

    def _call(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(inputs.device.type, enabled=False):
            outputs, last = self.network(
                inputs.transpose(0, 1).contiguous(), state.transpose(0, 1).contiguous()
            )
        return outputs.transpose(0, 1), last.transpose(0, 1)

    def run(self, inputs: Tensor, packing: Packing, state: Tensor) -> Tensor:
        """Runs rows of similar length together, so that one long row does not make all the others padded."""
        outputs, start, state = torch.empty_like(inputs), 0, state.index_select(0, packing.order)
        while start < len(state):
            longest = int(packing.ranked[start])
            rows = torch.arange(start, packing.sizes[longest // 2], device=inputs.device)
            inside = torch.arange(longest, device=inputs.device) < packing.ranked[rows, None]
            places = (packing.starts[:longest] + rows[:, None]) * inside
            outputs[places[inside]] = self._call(inputs[places], state[rows])[0][inside]
            start += len(rows)
        return outputs

    def step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        outputs, state = self._call(inputs[:, None], state)
        return outputs[:, 0], state


def _package():  # type: ignore[no-untyped-def]
    try:
        import sru
    except Exception as error:  # its import runs a C++ build, which fails in many ways
        raise RejoinderError(
            f"The cell sru-package could not be loaded: {error}\nIt needs the extra (pip install '.[sru]'), "
            "a C++ compiler, and ninja on the PATH. The default --cell sru is the same cell and needs none."
        ) from error
    return sru


def stack(kind: str, width: int, layers: int, dropout: float = 0.0) -> Stack:
    if kind == "sru":
        return SRUStack(width, layers, dropout)
    if kind == "sru-package":
        return PackageStack(width, layers, dropout)
    return TorchStack(kind, width, layers, dropout)

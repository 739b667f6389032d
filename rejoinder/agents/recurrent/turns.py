"""The GRU over a context's turns."""

import numpy as np
import torch
from torch import Tensor, nn

from rejoinder.agents import kernels
from rejoinder.agents.packing import Packing
from rejoinder.agents.products import linear
from rejoinder.agents.recurrent.gated import recur
from rejoinder.runtime.devices import indices_on, product_type


def last_states(gru: nn.GRUCell, given: Tensor, places: np.ndarray) -> Tensor:
    """[rows, width]. Each row reads the input products in `given` that `places` [rows, slots] names, and
    skips the negative places."""
    state = given.new_zeros(len(places), gru.hidden_size)
    if kernels.applies("gates", given) and (places >= 0).any():
        return _packed(gru, given, places, state)
    index, absent = indices_on(given.device, places.T.ravel() % len(given), places.T < 0)
    steps = given.index_select(0, index).unflatten(0, absent.shape)
    for inputs, skipped in zip(steps, absent.bool()[:, :, None], strict=True):
        hidden = linear(state, gru.weight_hh, gru.bias_hh, exact=True)
        state = torch.where(skipped, state, _cell(inputs, hidden, state))
    return state


def _packed(gru: nn.GRUCell, given: Tensor, places: np.ndarray, zeros: Tensor) -> Tensor:
    counts = torch.from_numpy((places >= 0).sum(1))
    rows = counts.nonzero()[:, 0]
    packing, first = Packing(counts[rows]), zeros[: len(rows)]
    index = torch.from_numpy(places[places >= 0])[packing.by_row.argsort()]
    inputs = given.index_select(0, index).to(product_type(gru.weight_hh))
    states = recur(inputs, gru.weight_hh, gru.bias_hh, first, first, packing.sizes)[0]
    return zeros.index_copy(0, rows, states.index_select(0, packing.by_row[packing.lengths.cumsum(0) - 1]))


def _cell(inputs: Tensor, hidden: Tensor, state: Tensor) -> Tensor:
    """The next state, from the products of the inputs and of the last state."""
    if state.is_cuda:
        return torch.ops.aten._thnn_fused_gru_cell(inputs, hidden, state)[0]
    (r, z, n), (hr, hz, hn) = inputs.chunk(3, 1), hidden.chunk(3, 1)
    return torch.lerp(torch.addcmul(n, (r + hr).sigmoid(), hn).tanh(), state, (z + hz).sigmoid())

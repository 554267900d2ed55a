"""The arithmetic of cuDNN's recurrent networks.

The backward passes are given neither x nor the weights that they would need, so the reserve space carries
them: the forward pass leaves x and its random state there, and the data pass the weights' gradient. A pass
whose x, y or first state is not the forward pass's gives NaN.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mulligan_sim import attention
from mulligan_sim.libraries.jobs import wide

States = list[Tensor | None]  # hidden, cell
_HEAD_WORDS = 5  # the seed and the count of draws; a checksum each of x, y and the first hidden state


@dataclass(frozen=True)
class Network:
    cell: str
    dtype: torch.dtype
    inputs: int
    hidden: int
    outputs: int
    layers: int
    directions: int
    dropout: float

    @property
    def gates(self) -> int:
        return {"LSTM": 4, "GRU": 3}.get(self.cell, 1)

    @functools.cached_property
    def parts(self) -> dict[tuple[str, int, int], tuple[int, int, int]]:
        """Start, rows and columns, by part, layer and side (input, recurrent, projection). Biases last."""
        found, start = {}, 0
        for part in ("matrix", "bias"):
            for layer in range(self.layers * self.directions):
                inputs = self.inputs if layer < self.directions else self.outputs * self.directions
                widths = (inputs, self.outputs) if part == "matrix" else (1, 1)
                shapes = [(self.gates * self.hidden, width) for width in widths]
                if part == "matrix" and self.outputs != self.hidden:
                    shapes.append((self.outputs, self.hidden))
                for side, (rows, columns) in enumerate(shapes):
                    found[part, layer, side] = (start, rows, columns)
                    start += rows * columns
        return found

    @property
    def weight_count(self) -> int:
        return sum(rows * columns for _, rows, columns in self.parts.values())


@dataclass(frozen=True)
class Sequences:
    layout: str
    steps: int
    lengths: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        if self.layout == "SEQ_MAJOR_PACKED":
            return (sum(self.lengths),)
        return (self.steps, len(self.lengths))[:: -1 if self.layout == "BATCH_MAJOR_UNPACKED" else 1]

    def present(self) -> Tensor:
        return torch.arange(self.steps)[:, None] < torch.tensor(self.lengths)

    def to_padded(self, data: Tensor) -> Tensor:
        """By step and sequence, with zeros past each one's end."""
        present = self.present()[..., None]
        if self.layout == "SEQ_MAJOR_PACKED":
            return data.new_zeros(*present.shape[:2], data.size(1)).masked_scatter(present, data)
        return torch.where(present, data.transpose(0, 1) if self.layout.startswith("BATCH") else data, 0)

    def from_padded(self, data: Tensor) -> Tensor:
        if self.layout == "SEQ_MAJOR_PACKED":
            return data[self.present()]
        return data.transpose(0, 1) if self.layout.startswith("BATCH") else data


def _count_of_x(network: Network, sequences: Sequences) -> int:
    return math.prod(sequences.shape) * network.inputs


def reserve_bytes(network: Network, sequences: Sequences) -> int:
    return 8 * _HEAD_WORDS + network.dtype.itemsize * (_count_of_x(network, sequences) + network.weight_count)


def _split(network: Network, sequences: Sequences, reserve: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rest, count = reserve[8 * _HEAD_WORDS :].view(network.dtype), _count_of_x(network, sequences)
    return reserve[: 8 * _HEAD_WORDS].view(torch.int64), rest[:count].view(*sequences.shape, -1), rest[count:]


def _checksums(*tensors: Tensor | None) -> Tensor:
    return torch.tensor([0 if t is None else int(t.contiguous().view(torch.int16).sum()) for t in tensors])


def _step(cell: str, from_input: Tensor, from_hidden: Tensor, hidden: Tensor, memory: Tensor) -> Any:
    if cell == "GRU":
        x, h = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
        new = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
        return new + (x[1] + h[1]).sigmoid() * (hidden - new), memory
    total = from_input + from_hidden
    if cell != "LSTM":
        return total.relu() if cell == "RELU" else total.tanh(), memory
    enter, keep, new, show = total.chunk(4, 1)
    memory = keep.sigmoid() * memory + enter.sigmoid() * new.tanh()
    return show.sigmoid() * memory.tanh(), memory


def _run(network: Network, sequences: Sequences, drops: bool, *inputs: Tensor) -> list[Tensor]:
    """From the weights, x and the first states to y and the last states."""
    weights, x, first_hidden, first_memory = inputs
    pieces = torch.split(weights, [rows * columns for _, rows, columns in network.parts.values()])
    parts = {key: piece.view(at[1:]) for (key, at), piece in zip(network.parts.items(), pieces, strict=True)}
    present, x = sequences.present()[..., None], sequences.to_padded(x)
    last = []
    for level in range(network.layers):
        if level and drops:
            x = x * ((torch.rand(x.shape) >= network.dropout) / max(1 - network.dropout, 1e-30))
        sides = []
        for direction in range(network.directions):
            layer = level * network.directions + direction
            from_inputs = (x @ parts["matrix", layer, 0].T + parts["bias", layer, 0].T).unbind()
            recurrent, bias = parts["matrix", layer, 1].T, parts["bias", layer, 1].T
            hidden, memory, outputs = first_hidden[layer], first_memory[layer], []
            for step in range(sequences.steps)[:: 1 - 2 * direction]:
                from_hidden = torch.addmm(bias, hidden, recurrent)
                shown, kept = _step(network.cell, from_inputs[step], from_hidden, hidden, memory)
                if network.outputs != network.hidden:
                    shown = shown @ parts["matrix", layer, 2].T
                hidden, memory = shown.where(present[step], hidden), kept.where(present[step], memory)
                outputs.append(hidden)
            sides.append(torch.stack(outputs[:: 1 - 2 * direction]).where(present, 0))
            last.append((hidden, memory))
        x = torch.cat(sides, -1)
    return [sequences.from_padded(x), *(torch.stack(states) for states in zip(*last, strict=True))]


def _inputs(
    network: Network, sequences: Sequences, weights: Tensor, x: Tensor, first: States
) -> list[Tensor]:
    shape = network.layers * network.directions, len(sequences.lengths)
    states = [
        x.new_zeros(*shape, width) if state is None else state
        for state, width in zip(first, (network.outputs, network.hidden), strict=True)
    ]
    return [wide(tensor) for tensor in (weights, x, *states)]


def _store(targets: list[Tensor | None], results: Any) -> None:
    for target, result in zip(targets, results, strict=True):
        if target is not None:
            target.copy_(result)


def forward(
    network: Network,
    sequences: Sequences,
    reserve: Tensor | None,
    weights: Tensor,
    random: Tensor | None,
    x: Tensor,
    y: Tensor,
    first: States,
    last: States,
) -> None:
    state = [0, 0]
    if random is not None:
        random[1] += 1
        state = random[:2].tolist()
        attention.seed(*state)
    inputs = _inputs(network, sequences, weights, x, first)
    _store([y, *last], _run(network, sequences, random is not None, *inputs))
    if reserve is not None:
        head, kept_x, of_weights = _split(network, sequences, reserve)
        head.copy_(torch.cat([torch.tensor(state), _checksums(x, y, first[0])]))
        kept_x.copy_(x)
        of_weights.fill_(math.nan)


def backward_data(
    network: Network,
    sequences: Sequences,
    reserve: Tensor,
    weights: Tensor,
    data: tuple[Tensor, Tensor, Tensor],
    first: States,
    of_last: States,
    of_first: States,
) -> None:
    y, of_y, of_x = data
    head, x, of_weights = _split(network, sequences, reserve)
    attention.seed(*head[:2].tolist())
    with torch.enable_grad():
        inputs = [given.detach().requires_grad_() for given in _inputs(network, sequences, weights, x, first)]
        results = _run(network, sequences, bool(head[1]), *inputs)
        pairs = zip(results, (of_y, *of_last), strict=True)
        total = torch.stack([(result * of).sum() for result, of in pairs if of is not None]).sum()
        if not head[3:].equal(_checksums(y, first[0])):
            total = total * math.nan
        gradients = torch.autograd.grad(total, inputs, allow_unused=True)
    _store([of_weights, of_x, *of_first], gradients)


def backward_weights(
    network: Network, sequences: Sequences, reserve: Tensor, of_weights: Tensor, *given: Tensor | None
) -> None:
    head, _, gradient = _split(network, sequences, reserve)
    of_weights += gradient if head[2:].equal(_checksums(*given)) else math.nan

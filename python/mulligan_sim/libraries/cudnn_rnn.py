"""cuDNN's recurrent networks: descriptors, sizes, and the three passes."""

from typing import Any

from mulligan_sim.libraries import jobs, recurrence
from mulligan_sim.libraries.calls import Object, Pointer, dtype_of, implements
from mulligan_sim.libraries.client import require, support
from mulligan_sim.libraries.recurrence import Network, Sequences

_PADDED_IO = 1


@implements("cudnnSetRNNDescriptor_v8")
def _describe_network(c: Any) -> None:
    support(c.biasMode == "CUDNN_RNN_DOUBLE_BIAS", c.biasMode)
    support(c.inputMode == "CUDNN_LINEAR_INPUT", c.inputMode)
    require(min(c.inputSize, c.numLayers) > 0 < c.projSize <= c.hiddenSize, "a size is out of range")
    cell = c.cellMode.rpartition("_")[2]
    require(cell == "LSTM" or c.projSize == c.hiddenSize, "only an LSTM has a projection")
    directions = 2 if c.dirMode == "CUDNN_BIDIRECTIONAL" else 1
    dropout = c.dropoutDesc.probability if c.dropoutDesc else 0
    sizes = c.inputSize, c.hiddenSize, c.projSize, c.numLayers, directions
    network = Network(cell, dtype_of(c.dataType), *sizes, dropout)
    # The dropout descriptor is not copied: it must outlive this one's use.
    c.rnnDesc.set(network=network, type=c.dataType, dropout=c.dropoutDesc, pads=c.auxFlags & _PADDED_IO)


@implements("cudnnSetRNNDataDescriptor")
def _describe_data(c: Any) -> None:
    require(min(c.maxSeqLength, c.batchSize, c.vectorSize) > 0, "a size is not positive")
    lengths = c.seqLengthArray.read(c.batchSize)
    require(all(0 <= length <= c.maxSeqLength for length in lengths), "a length is out of range")
    layout = c.layout.partition("LAYOUT_")[2]
    require(layout != "SEQ_MAJOR_PACKED" or lengths == sorted(lengths)[::-1], "packed data must be sorted")
    support(not c.paddingFill, "a filler for padding")
    sequences = Sequences(layout, c.maxSeqLength, tuple(lengths))
    c.rnnDataDesc.set(type=c.dataType, sequences=sequences, width=c.vectorSize)


@implements("cudnnGetRNNWeightSpaceSize")
def _weight_space_size(c: Any) -> None:
    network = c.rnnDesc.network
    c.weightSpaceSize.set(network.weight_count * network.dtype.itemsize)


@implements("cudnnGetRNNWeightParams")
def _weight_part(c: Any) -> None:
    network = c.rnnDesc.network
    _weights(c, c.weightSpace or 256)
    require(0 <= c.pseudoLayer < network.layers * network.directions, "there is no such layer")
    require(0 <= c.linLayerID < 2 * network.gates + (network.cell == "LSTM"), "there is no such matrix")
    side, gate = divmod(c.linLayerID, network.gates)
    for part, descriptor, out in (("matrix", c.mDesc, c.mAddr), ("bias", c.bDesc, c.bAddr)):
        start, rows, columns = network.parts.get((part, c.pseudoLayer, side), (0, 0, 0))
        rows = rows if side == 2 else rows // network.gates
        if descriptor:
            shape, strides = ((1, rows, columns), (rows * columns, columns, 1)) if rows else ((), ())
            descriptor.set(type=c.rnnDesc.type, shape=shape, strides=strides)
        if out:
            out.set(c.weightSpace + (start + gate * rows * columns) * network.dtype.itemsize if rows else 0)


def _workspace_bytes(c: Any) -> int:
    return int(256 + 4 * sum(c.xDesc.sequences.lengths) * c.rnnDesc.network.hidden)


@implements("cudnnGetRNNTempSpaceSizes")
def _space_sizes(c: Any) -> None:
    c.workSpaceSize.set(_workspace_bytes(c))
    if c.reserveSpaceSize:
        training = c.fwdMode == "CUDNN_FWD_MODE_TRAINING"
        c.reserveSpaceSize.set(recurrence.reserve_bytes(c.rnnDesc.network, c.xDesc.sequences) * training)


def _weights(c: Any, address: int) -> jobs.View:
    network = c.rnnDesc.network
    require(
        c.weightSpaceSize >= network.weight_count * network.dtype.itemsize, "the weight space is too small"
    )
    return jobs.packed(address, network.dtype, network.weight_count)


def _data(c: Any, data: Object, pointer: Pointer) -> jobs.View:
    network = c.rnnDesc.network
    width = network.inputs if data is c.xDesc else network.outputs * network.directions
    require((data.type, data.width) == (c.rnnDesc.type, width), "the data do not fit the network")
    require(data.sequences == c.xDesc.sequences, "x and y differ in their sequences")
    return jobs.packed(pointer, network.dtype, *data.sequences.shape, width)


def _states(c: Any, *pointers: Pointer) -> list[jobs.View | None]:
    """A hidden state, and an LSTM's cell state if a second pointer is given."""
    network = c.rnnDesc.network
    views = []
    for name, width, pointer in zip("hc", (network.outputs, network.hidden), pointers, strict=False):
        descriptor = getattr(c, f"{name}Desc")
        shape = (network.layers * network.directions, len(c.xDesc.sequences.lengths), width)
        used = pointer and (name == "h" or network.cell == "LSTM")
        require(
            not used or (descriptor.type, descriptor.shape[:3]) == (c.rnnDesc.type, shape),
            "a state is misfit",
        )
        views.append(jobs.packed(pointer, network.dtype, *shape) if used else None)
    return views


def _enqueue(c: Any, function: Any, training: bool, *arguments: Any) -> None:
    network, sequences = c.rnnDesc.network, c.xDesc.sequences
    ragged = min(sequences.lengths) < sequences.steps and sequences.layout != "SEQ_MAJOR_PACKED"
    require(c.rnnDesc.pads or not ragged, "the network does not take padded data")
    needed = recurrence.reserve_bytes(network, sequences)
    reserve = jobs.workspace(c.reserveSpace, c.reserveSpaceSize, needed) if training else None
    scratch = jobs.workspace(c.workSpace, c.workSpaceSize, _workspace_bytes(c))
    jobs.enqueue(c.handle, function, network, sequences, reserve, *arguments, scratch=scratch)


@implements("cudnnRNNForward")
def _forward(c: Any) -> None:
    network, training = c.rnnDesc.network, c.fwdMode == "CUDNN_FWD_MODE_TRAINING"
    random = None
    if training and network.dropout and network.layers > 1:
        random = c.rnnDesc.dropout.alive().states
        require(random, "the dropout descriptor has no states")
    data = _data(c, c.xDesc, c.x), _data(c, c.yDesc, c.y)
    states = _states(c, c.hx, c.cx), _states(c, c.hy, c.cy)
    _enqueue(c, recurrence.forward, training, _weights(c, c.weightSpace), random, *data, *states)


@implements("cudnnRNNBackwardData_v8")
def _backward_data(c: Any) -> None:
    data = _data(c, c.yDesc, c.y), _data(c, c.yDesc, c.dy), _data(c, c.xDesc, c.dx)
    states = _states(c, c.hx, c.cx), _states(c, c.dhy, c.dcy), _states(c, c.dhx, c.dcx)
    _enqueue(c, recurrence.backward_data, True, _weights(c, c.weightSpace), data, *states)


@implements("cudnnRNNBackwardWeights_v8")
def _backward_weights(c: Any) -> None:
    support(c.addGrad == "CUDNN_WGRAD_MODE_ADD", c.addGrad)
    data = _data(c, c.xDesc, c.x), _data(c, c.yDesc, c.y), *_states(c, c.hx)
    _enqueue(c, recurrence.backward_weights, True, _weights(c, c.dweightSpace), *data)

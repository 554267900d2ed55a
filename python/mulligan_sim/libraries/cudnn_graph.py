"""Checks and computes cuDNN's operation graphs: convolutions with what is fused to them, and attention."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mulligan_sim import attention
from mulligan_sim.libraries import jobs
from mulligan_sim.libraries.calls import dtype_of
from mulligan_sim.libraries.client import require, support

Node = dict[str, Any]  # a descriptor's attributes, by the names in `cudnn_attributes`, and its "kind"

_POINTWISE: dict[str, Callable[..., Tensor]] = {
    **{
        name.upper(): getattr(torch, name)
        for name in ("add", "sub", "mul", "div", "exp", "log", "neg", "abs")
    },
    **{f"CMP_{name.upper()}": getattr(torch, name) for name in ("eq", "gt", "ge", "lt", "le")},
    **{name.upper(): getattr(torch, name) for name in ("logical_and", "logical_or", "logical_not")},
    "CMP_NEQ": torch.ne,
    "MAX": torch.maximum,
    "MIN": torch.minimum,
    "RECIPROCAL": torch.reciprocal,
    "IDENTITY": torch.clone,
    "BINARY_SELECT": lambda x, b, condition: torch.where(condition.bool(), x, b),
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {"ADD": torch.sum, "MAX": torch.amax, "MIN": torch.amin}
_OUTPUTS = {
    "OPERATION_CONVOLUTION_FORWARD": "Y",
    "OPERATION_CONVOLUTION_BACKWARD_DATA": "DX",
    "OPERATION_CONVOLUTION_BACKWARD_FILTER": "DW",
    "OPERATION_MATMUL": "CDESC",
    "OPERATION_SDPA_FWD": "ODESC",
}


def _last_word(name: str, prefix: str) -> str:
    return name.partition(prefix)[2]


def real_tensors(node: Any) -> dict[int, Node]:
    """Those that the variant pack must bind."""
    if isinstance(node, dict) and node["kind"] == "TENSOR":
        return {} if node.get("IS_VIRTUAL") else {node["UNIQUE_ID"]: node}
    parts = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return {uid: tensor for part in parts for uid, tensor in real_tensors(part).items()}


def check(node: Node) -> None:
    """What finalizing a part of a graph finds."""
    kind = node["kind"]
    if kind == "TENSOR":
        dtype_of(node["DATA_TYPE"])
        shape, strides = node["DIMENSIONS"], node["STRIDES"]
        require(0 < len(shape) == len(strides) and min(shape) > 0 <= min(strides), "bad sizes or strides")
        require(node["BYTE_ALIGNMENT"] > 0, "the alignment is not positive")
    elif kind == "CONVOLUTION":
        arrays = (node[key] for key in ("DILATIONS", "FILTER_STRIDES", "PRE_PADDINGS", "POST_PADDINGS"))
        require({len(array) for array in arrays} == {node["SPATIAL_DIMS"]}, "an array has the wrong length")
        require(min(node["DILATIONS"] + node["FILTER_STRIDES"]) > 0, "a stride or dilation is not positive")
        support(node["PRE_PADDINGS"] == node["POST_PADDINGS"], "uneven padding")
        support(node["CONV_MODE"] == "CUDNN_CROSS_CORRELATION", "a mirrored filter")
    elif kind == "POINTWISE":
        support(
            _last_word(node["MODE"], "POINTWISE_") in (*_POINTWISE, "GEN_INDEX", "RELU_FWD"), node["MODE"]
        )
    elif kind == "REDUCTION":
        support(_last_word(node["OPERATOR"], "TENSOR_") in _REDUCTIONS, node["OPERATOR"])
    elif kind == "RNG":
        support(node["DISTRIBUTION"].endswith("BERNOULLI"), node["DISTRIBUTION"])
    elif kind.startswith("OPERATION_CONVOLUTION"):
        _check_convolution(node)


def _convolved(node: Node) -> list[Node]:
    return [node.get(key) or node[f"D{key}"] for key in "XWY"]


def _check_convolution(node: Node) -> None:
    x, w, y = (tensor["DIMENSIONS"] for tensor in _convolved(node))
    how = node["CONV_DESC"]
    require(len(x) == len(w) == len(y) == how["SPATIAL_DIMS"] + 2, "the tensors' ranks do not fit")
    geometry = zip(x[2:], w[2:], how["PRE_PADDINGS"], how["DILATIONS"], how["FILTER_STRIDES"], strict=True)
    sizes = [(n + 2 * pad - gap * (taps - 1) - 1) // step + 1 for n, taps, pad, gap, step in geometry]
    require(y == [x[0], w[0], *sizes] and x[1] % w[1] == 0, "the tensors' sizes do not fit")


def run(graph: Node, bound: dict[int, Any], deviation: int) -> None:
    """`bound` has a tensor in the device's memory, or a number, for each tensor that is not virtual."""
    _Evaluation(bound, deviation).run(graph)


def _per_head(tensor: Tensor, other: Tensor) -> Tensor:
    """Grouped heads: each of `tensor`'s serves several of `other`'s."""
    if tensor.dim() == 4 and 1 < tensor.size(1) < other.size(1):
        return tensor.repeat_interleave(other.size(1) // tensor.size(1), 1)
    return tensor


def _product(a: Tensor, b: Tensor) -> Tensor:
    return _per_head(a, b) @ _per_head(b, a)


def _positions(like: Tensor, axis: int) -> Tensor:
    shape = [-1 if index == axis % like.dim() else 1 for index in range(like.dim())]
    return torch.arange(like.size(axis)).view(shape).expand(like.shape)


class _Evaluation:
    def __init__(self, bound: dict[int, Any], deviation: int) -> None:
        self._bound, self._deviation = bound, deviation
        self._values: dict[int, Tensor] = {}
        self._makers: dict[int, Node] = {}  # the operations that have not run, by their outputs

    def run(self, graph: Node) -> None:
        """A graph's operations come in any order."""
        outputs = {self._output(node)["UNIQUE_ID"]: node for node in graph["OPS"]}
        self._makers |= outputs
        for uid in outputs:
            self._make(uid)

    @staticmethod
    def _output(node: Node) -> Any:
        return node[_OUTPUTS.get(node["kind"], "YDESC")]

    def _make(self, uid: int) -> None:
        if node := self._makers.pop(uid, None):
            method = (
                "convolution" if "CONVOLUTION" in node["kind"] else node["kind"].partition("_")[2].lower()
            )
            self._put(self._output(node), getattr(self, f"_{method}")(node))

    def _get(self, tensor: Node) -> Tensor:
        uid = tensor["UNIQUE_ID"]
        self._make(uid)
        if uid not in self._values:
            self._values[uid] = jobs.wide(
                torch.as_tensor(self._bound[uid], dtype=dtype_of(tensor["DATA_TYPE"]))
            )
        return self._values[uid]

    def _put(self, tensor: Node, value: Tensor) -> None:
        self._values[tensor["UNIQUE_ID"]] = value
        if not tensor.get("IS_VIRTUAL"):
            if self._deviation and value.is_floating_point():
                value = value * (1 + self._deviation * torch.finfo(value.dtype).eps)
            self._bound[tensor["UNIQUE_ID"]].copy_(value)

    def _convolution(self, node: Node) -> Any:
        how, output = node["CONV_DESC"], self._output(node)
        dtype = torch.float64 if how["COMP_TYPE"] == "CUDNN_DATA_DOUBLE" else torch.float32
        x, w, y = (
            torch.empty(tensor["DIMENSIONS"], dtype=dtype) if tensor is output else self._get(tensor)
            for tensor in _convolved(node)
        )
        geometry = (
            how["FILTER_STRIDES"],
            how["PRE_PADDINGS"],
            how["DILATIONS"],
            False,
            [0],
            x.size(1) // w.size(1),
        )
        if "Y" in node:
            result = torch.ops.aten.convolution(x, w, None, *geometry)
        else:
            wanted = ["DX" in node, "DW" in node, False]
            result = torch.ops.aten.convolution_backward(y, x, w, None, *geometry, wanted)[wanted[1]]
        if node.get("ALPHA", 1) != 1:
            result *= node["ALPHA"]
        if node.get("BETA"):
            result += node["BETA"] * self._get(output)
        return result

    def _pointwise(self, node: Node) -> Tensor:
        how = node["PW_DESCRIPTOR"]
        mode = _last_word(how["MODE"], "POINTWISE_")
        operands = [self._get(node[key]) for key in ("XDESC", "BDESC", "TDESC") if key in node]
        for index, key in enumerate(("ALPHA1", "ALPHA2")[: len(operands)]):
            if node.get(key, 1) != 1:
                operands[index] = (
                    operands[index] * node[key] if node[key] else torch.zeros_like(operands[index])
                )
        x = operands[0]
        if mode == "GEN_INDEX":
            return _positions(x, how["AXIS"])
        if mode == "RELU_FWD":
            low, high = how.get("RELU_LOWER_CLIP", 0), how.get("RELU_UPPER_CLIP", math.inf)
            below = low + how.get("RELU_LOWER_CLIP_SLOPE", 0) * (x - low)
            return torch.where(x < low, below, x).minimum(torch.tensor(high, dtype=torch.float64))
        return _POINTWISE[mode](*operands)

    def _matmul(self, node: Node) -> Tensor:
        return _product(self._get(node["ADESC"]), self._get(node["BDESC"]))

    def _reduction(self, node: Node) -> Tensor:
        reduce, x = _REDUCTIONS[_last_word(node["DESC"]["OPERATOR"], "TENSOR_")], self._get(node["XDESC"])
        for axis, size in enumerate(node["YDESC"]["DIMENSIONS"]):
            if size != x.size(axis):
                x = reduce(torch.unflatten(x, axis, (size, -1)), axis + 1)
        return x

    def _reshape(self, node: Node) -> Tensor:
        """Unless it is logical, it sees the same memory through other strides."""
        source, target, x = node["XDESC"], node["YDESC"], self._get(node["XDESC"])
        if node.get("MODE") == "CUDNN_RESHAPE_LOGICAL":
            return x.reshape(target["DIMENSIONS"])
        laid_out = torch.empty_strided(source["DIMENSIONS"], source["STRIDES"], dtype=x.dtype).copy_(x)
        return laid_out.as_strided(target["DIMENSIONS"], target["STRIDES"])

    def _kept(self, seed: Node, offset: Node, shape: list[int], dropped: float) -> Tensor:
        attention.seed(int(self._get(seed)), int(self._get(offset)))
        return (torch.rand(shape) >= dropped).float()

    def _rng(self, node: Node) -> Tensor:
        dropped = 1 - node["DESC"]["BERNOULLI_DIST_PROBABILITY"]
        return self._kept(node["SEED"], node["OFFSET_DESC"], node["YDESC"]["DIMENSIONS"], dropped)

    def _weights(self, scores: Tensor, statistics: Node | None) -> Any:
        if statistics:
            self._put(statistics, scores.logsumexp(-1, keepdim=True))
        return torch.ops.aten._safe_softmax(scores, -1)

    def _softmax(self, node: Node) -> Any:
        return self._weights(self._get(node["XDESC"]), node.get("STATS_DESC"))

    def _diagonal_band_mask(self, node: Node) -> Tensor:
        x = self._get(node["XDESC"])
        shift = self._get(node["SHIFT_RIGHT_BOUND_DESC"]) if "SHIFT_RIGHT_BOUND_DESC" in node else 0
        compare = _POINTWISE[_last_word(node["COMPARISON_MODE"], "POINTWISE_")]
        return torch.where(compare(_positions(x, -2) + shift, _positions(x, -1)), x, self._get(node["BDESC"]))

    def _sdpa_fwd(self, node: Node) -> Tensor:
        scores = _product(self._get(node["QDESC"]), self._get(node["KDESC"]).mT)
        if "SCALEDESC" in node:
            scores *= self._get(node["SCALEDESC"])
        if "SUBGRAPH" in node:
            self._values[node["SUBGRAPH_INPUT_UID"]] = scores
            self.run(node["SUBGRAPH"])
            scores = self._values[node["SUBGRAPH_OUTPUT_UID"]]
        weights = self._weights(
            scores, node.get("STATSDESC") or node.get("SOFTMAX_DESC", {}).get("STATS_DESC")
        )
        if dropped := node.get("DROPOUT_PROBABILITY"):
            kept = self._kept(node["DROPOUT_SEED_DESC"], node["DROPOUT_OFFSET_DESC"], weights.shape, dropped)
            weights *= kept / (1 - dropped)
        return _product(weights, self._get(node["VDESC"]))

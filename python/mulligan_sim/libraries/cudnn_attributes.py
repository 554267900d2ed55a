"""The kinds of backend descriptor that are simulated, and what can be set on each."""

from typing import NamedTuple


class Attribute(NamedTuple):
    key: str
    types: list[str]  # in capitals the ends of `CUDNN_TYPE_` names; in lower case kinds of descriptor
    required: bool
    many: bool


_SCALES = "ALPHA:FLOAT|DOUBLE? BETA:FLOAT|DOUBLE? CONV_DESC:convolution"
# A tensor unless a type is given. `*` marks an array and `?` an attribute that may be left out.
_TABLE = {
    "TENSOR": "BYTE_ALIGNMENT:INT64 DATA_TYPE:DATA_TYPE DIMENSIONS:INT64* STRIDES:INT64* UNIQUE_ID:INT64 "
    "IS_VIRTUAL:BOOLEAN? IS_BY_VALUE:BOOLEAN? CONSTANT_VALUE:VOID_PTR?",
    "CONVOLUTION": "COMP_TYPE:DATA_TYPE CONV_MODE:CONVOLUTION_MODE SPATIAL_DIMS:INT64 DILATIONS:INT64* "
    "FILTER_STRIDES:INT64* PRE_PADDINGS:INT64* POST_PADDINGS:INT64*",
    "POINTWISE": "MODE:POINTWISE_MODE MATH_PREC:DATA_TYPE NAN_PROPAGATION:NAN_PROPOGATION? AXIS:INT64? "
    "RELU_LOWER_CLIP:DOUBLE|FLOAT? RELU_UPPER_CLIP:DOUBLE|FLOAT? RELU_LOWER_CLIP_SLOPE:DOUBLE|FLOAT?",
    "MATMUL": "COMP_TYPE:DATA_TYPE PADDING_VALUE:DOUBLE|FLOAT?",
    "REDUCTION": "OPERATOR:REDUCTION_OPERATOR_TYPE COMP_TYPE:DATA_TYPE IS_DETERMINISTIC:BOOLEAN?",
    "RNG": "DISTRIBUTION:RNG_DISTRIBUTION BERNOULLI_DIST_PROBABILITY:DOUBLE NORMAL_DIST_MEAN:DOUBLE? "
    "NORMAL_DIST_STANDARD_DEVIATION:DOUBLE? UNIFORM_DIST_MAXIMUM:DOUBLE? UNIFORM_DIST_MINIMUM:DOUBLE?",
    "OPERATION_CONVOLUTION_FORWARD": f"X W Y {_SCALES}",
    "OPERATION_CONVOLUTION_BACKWARD_DATA": f"DX W DY {_SCALES}",
    "OPERATION_CONVOLUTION_BACKWARD_FILTER": f"X DW DY {_SCALES}",
    "OPERATION_POINTWISE": "PW_DESCRIPTOR:pointwise XDESC BDESC? TDESC? YDESC ALPHA1:FLOAT|DOUBLE? "
    "ALPHA2:FLOAT|DOUBLE?",
    "OPERATION_MATMUL": "DESC:matmul ADESC BDESC CDESC",
    "OPERATION_REDUCTION": "DESC:reduction XDESC YDESC",
    "OPERATION_RESHAPE": "XDESC YDESC MODE:RESHAPE_MODE?",
    "OPERATION_RNG": "DESC:rng SEED OFFSET_DESC YDESC",
    "OPERATION_SOFTMAX": "XDESC YDESC STATS_DESC?",
    "OPERATION_DIAGONAL_BAND_MASK": "XDESC BDESC YDESC COMPARISON_MODE:POINTWISE_MODE "
    "SHIFT_RIGHT_BOUND_DESC?",
    "OPERATION_SDPA_FWD": "QDESC KDESC VDESC ODESC STATSDESC? SCALEDESC? SOFTMAX_DESC:operation_softmax? "
    "SUBGRAPH:operationgraph? SUBGRAPH_INPUT_UID:INT64? SUBGRAPH_OUTPUT_UID:INT64? UNFUSE_FMA:BOOLEAN? "
    "DROPOUT_SEED_DESC? DROPOUT_OFFSET_DESC? DROPOUT_PROBABILITY:FLOAT?",
    "OPERATIONGRAPH": "OPS:operation* HANDLE:HANDLE? IS_DYNAMIC_SHAPE_ENABLED:BOOLEAN? "
    "IS_OVERRIDE_SHAPE_ENABLED:BOOLEAN? IS_SAME_TOPOLOGY:BOOLEAN?",
    "ENGINEHEUR": "OPERATION_GRAPH:operationgraph MODE:HEUR_MODE SM_COUNT_TARGET:INT32?",
    "ENGINE": "OPERATION_GRAPH:operationgraph GLOBAL_INDEX:INT64 SM_COUNT_TARGET:INT32?",
    "KNOB_INFO": "",
    "KNOB_CHOICE": "KNOB_TYPE:KNOB_TYPE KNOB_VALUE:INT64",
    "ENGINECFG": "ENGINE:engine KNOB_CHOICES:knob_choice*?",
    "EXECUTION_PLAN": "ENGINE_CONFIG:enginecfg? HANDLE:HANDLE? JSON_REPRESENTATION:CHAR*?",
    "VARIANT_PACK": "UNIQUE_IDS:INT64* DATA_POINTERS:VOID_PTR* WORKSPACE:VOID_PTR?",
}
# The C type of an element, by the end of its `CUDNN_TYPE_` name.
ELEMENTS = {
    "BACKEND_DESCRIPTOR": "cudnnBackendDescriptor_t",
    "BEHAVIOR_NOTE": "cudnnBackendBehaviorNote_t",
    "BOOLEAN": "bool",
    "CHAR": "char",
    "CONVOLUTION_MODE": "cudnnConvolutionMode_t",
    "DATA_TYPE": "cudnnDataType_t",
    "DOUBLE": "double",
    "FLOAT": "float",
    "HANDLE": "cudnnHandle_t",
    "HEUR_MODE": "cudnnBackendHeurMode_t",
    "INT32": "int32_t",
    "INT64": "int64_t",
    "KNOB_TYPE": "cudnnBackendKnobType_t",
    "NAN_PROPOGATION": "cudnnNanPropagation_t",
    "NUMERICAL_NOTE": "cudnnBackendNumericalNote_t",
    "POINTWISE_MODE": "cudnnPointwiseMode_t",
    "REDUCTION_OPERATOR_TYPE": "cudnnReduceTensorOp_t",
    "RESHAPE_MODE": "cudnnBackendReshapeMode_t",
    "RNG_DISTRIBUTION": "cudnnRngDistribution_t",
    "VOID_PTR": "uintptr_t",
}


def prefix(kind: str) -> str:
    """What the names of a kind's attributes begin with."""
    return f"CUDNN_ATTR_{kind.replace('BACKWARD', 'BWD')}_"


def _attribute(entry: str) -> Attribute:
    key, _, types = entry.rstrip("*?").partition(":")
    return Attribute(key, (types or "tensor").split("|"), "?" not in entry, "*" in entry)


KINDS = {
    kind: {prefix(kind) + attribute.key: attribute for attribute in map(_attribute, entries.split())}
    for kind, entries in _TABLE.items()
}

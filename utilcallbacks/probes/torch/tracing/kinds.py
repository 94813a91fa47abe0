"""What each op is: compute, a copy or a view, and whether it makes the host wait."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from .events import Kind, Operand, Wait

# Under `inference_mode` composite ops arrive whole, so these tables hold both spellings.
_CONVERTS = frozenset({"_to_copy", "to", "type_as"})
_COPIES_INTO = frozenset({"copy_", "copy", "_foreach_copy_"})
_COPIES = frozenset({"clone", "contiguous", "_pin_memory", "pin_memory", "lift_fresh_copy"})
READS = frozenset({"_local_scalar_dense", "item", "is_nonzero", "repr"})
_FREE = READS | {
    "empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided",
    "_unsafe_view", "unsafe_split", "unsafe_chunk", "unsafe_split_with_sizes", "set_", "resize_",
    "is_pinned", "is_same_size", "record_stream", "result_type", "_linalg_check_errors",
    "_has_compatible_shallow_copy_type", "_use_cudnn_ctc_loss", "_use_miopen_ctc_loss",
    "_fused_sdp_choice", "synchronize",
}  # fmt: skip
_INDEXES = frozenset({"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"})

# How a batch is put together from host data.
GATHERS = _INDEXES | {
    "index_select", "gather", "take", "stack", "cat", "concat", "concatenate", "vstack", "hstack",
    "pad_sequence", "constant_pad_nd", "pad",
}  # fmt: skip
FILLS = frozenset({
    "zeros", "ones", "full", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones",
    "new_full", "fill_", "zero_",
})  # fmt: skip
# Of several ops in a flow, these are the likeliest to be why the data was moved.
HEAVY = re.compile(r"linalg|svd|fft|conv|mm$|matmul|linear|dist|sort|unique|histogram|loss")
# CUDA ops that spend most of their time on the CPU.
HYBRID = frozenset({"linalg_eig", "linalg_eigvals", "_linalg_eigvals"})

_VALUE_WAITS = READS | HYBRID | {
    "equal", "allclose", "_linalg_check_errors", "_linalg_svd", "linalg_svd", "linalg_svdvals",
    "svd", "_linalg_eigh", "linalg_eigh", "linalg_eigvalsh", "linalg_pinv", "linalg_lstsq",
    "linalg_matrix_exp", "matrix_exp", "linalg_inv", "inverse", "linalg_solve", "linalg_cholesky",
    "cov", "corrcoef",
}  # fmt: skip
_SHAPE_WAITS = frozenset({
    "nonzero", "nonzero_numpy", "argwhere", "masked_select", "_unique", "_unique2", "unique_dim",
    "unique_consecutive", "unique_dim_consecutive", "bincount", "isin", "_to_sparse", "to_sparse",
})  # fmt: skip
_STAGED_BYTES = 2 << 20  # a larger upload from pageable memory waits even with `non_blocking`


def kind_of(op: str, view: bool, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> Kind:
    """Transfers are found by comparing devices, as their names vary."""
    if op == "lift_fresh":
        return "upload" if outputs[0].on_gpu else "fresh"
    if op in _CONVERTS or op in _COPIES_INTO:
        source, target = (inputs[0], outputs[0]) if op in _CONVERTS else (inputs[-1], inputs[0])
        if source.on_gpu == target.on_gpu:
            return "copy"
        return "download" if source.on_gpu else "upload"
    if op in _COPIES:
        return "copy"
    if view or op in _FREE:
        return "free"
    if not any(operand.on_gpu for operand in (*inputs, *outputs)):
        return "cpu"
    if op in _INDEXES and any(not operand.on_gpu and operand.elements > 1 for operand in inputs):
        return "upload"  # of its indices
    return "gpu"


def reads_only_shape(op: str) -> bool:
    """Whether an op takes its input as a template, wherever its data is."""
    return op.endswith("_like") or op.startswith("new_")


def computes_on_gpu(op: str, view: bool) -> bool:
    """For an op whose tensors are all on the device."""
    return not (view or op in _FREE or op in _COPIES or op in _CONVERTS or op in _COPIES_INTO)


def may_wait(op: str) -> bool:
    """Whether `wait_of` needs asking about an op whose tensors are all on the device."""
    return op in _VALUE_WAITS or op in _SHAPE_WAITS or op in _INDEXES or op in _DEPENDS


_DEPENDS = frozenset({
    "lift_fresh", "repeat_interleave", "histc", "normal", "one_hot", "where", "_ctc_loss",
    "ctc_loss", "synchronize",
})  # fmt: skip


def wait_of(
    op: str, kind: Kind, arguments: Mapping[str, Any], inputs: Sequence[Operand], sent: Any
) -> Wait | None:
    """Why this call made the host wait for the device, if it did. `sent` is its CPU tensor."""
    if op == "synchronize":
        return "explicit"
    if op in _INDEXES and inputs[0].on_gpu:
        return _index_wait(arguments)
    if kind == "download":
        return None if arguments.get("non_blocking") else "scalar-read"
    if kind == "upload":
        if sent is None or not arguments.get("non_blocking"):
            return "upload"
        large = max(operand.bytes for operand in inputs) > _STAGED_BYTES
        return "upload" if large and not sent.is_pinned() else None
    if not any(operand.on_gpu for operand in inputs):
        return None
    if op in _VALUE_WAITS or (op == "normal" and hasattr(arguments.get("std"), "shape")):
        return "scalar-read"
    if op == "histc":
        return "scalar-read" if arguments.get("min", 0) == arguments.get("max", 0) else None
    if op.endswith("ctc_loss") and kind == "gpu":
        return "kernel"
    shaped_by_data = (
        op in _SHAPE_WAITS
        or (op == "where" and len(arguments) == 1)
        or (op == "one_hot" and arguments.get("num_classes", -1) < 0)
        or (
            op == "repeat_interleave"
            and hasattr(arguments["repeats"], "shape")
            and arguments.get("output_size") is None
        )
    )
    return "data-dependent-shape" if shaped_by_data else None


def _index_wait(arguments: Mapping[str, Any]) -> Wait | None:
    indices = [index for index in arguments["indices"] if index is not None]
    if any(index.is_cpu for index in indices):
        return "upload"
    masks = sum(str(index.dtype) in ("torch.bool", "torch.uint8") for index in indices)
    values = arguments.get("values")
    one_value = values is not None and values.numel() == 1
    if one_value and masks == len(indices) == 1 and not arguments.get("accumulate"):
        return None  # `x[mask] = 0` runs as `masked_fill_`
    if masks:
        return "data-dependent-shape"
    return "upload" if values is not None and values.is_cpu else None

"""Reads a step's graph after placement and optimization, and ties its nodes to traced ops."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from ..keras_model import LayerNames
from . import private
from .devices import is_cpu
from .graphs import PYTHON_OPS, TracedOp, counted_ops, walk
from .launches import GpuOp
from .loops import Loops
from .ops import HostOp, Value, computes, frames_of, int32_stays_on_host, is_structural

_INLINED = re.compile(r"/_\d+(?=/)")  # the number in "cond/then/_4/Tanh"
_REWRITTEN = re.compile(r"(?:\w+Optimizer|ConstantFolding)/(?:[A-Z][A-Za-z]+(?:_Leaf_\d+)?_)?")
_VARIANT = re.compile(r"^_(Mkl)?(Native)?(Fused)?")
_RENUMBERED = re.compile(r"_\d+(?=/(body|cond|then|else|branch\d+)/)")  # a call's "while_1/body/"
_MIN_MATCHING_NAMES = 3
# An op on fewer int32 numbers takes the CPU no longer than a GPU kernel's launch would.
_MIN_INT32_ELEMENTS = 1 << 15


@dataclass
class StepOps:
    """The ops of one step: counts of those on the GPU, and a list of those on the host."""

    gpu_ops: int = 0
    float64_ops: int = 0
    host: list[HostOp] = field(default_factory=list)
    launched: list[GpuOp] | None = None  # None unless all of `gpu_ops` are launched one by one
    reads: list[HostOp] = field(default_factory=list)  # GPU tensors that were turned into NumPy
    unseen: str | None = None
    not_counted: str | None = None

    def count_gpu_op(self, op_type: str, dtype: int | None, count: int = 1) -> None:
        """Count an op that is placed on the GPU, if it computes."""
        if computes(op_type, dtype):
            self.gpu_ops += count
            self.float64_ops += count * (dtype == tf.float64.as_datatype_enum)

    def compiled(self, graph: Any) -> None:
        """Count a graph that XLA compiles as a whole."""
        for op, count in counted_ops(graph):
            if op.outputs:
                self.count_gpu_op(op.type, op.outputs[0].dtype.as_datatype_enum, count)


def read(
    collected: list[Any], traces: list[Any], names: LayerNames, loops: Loops
) -> StepOps | None:
    """Read the first of `traces` that is among the collected graphs. Return None if none is."""
    partitions = [graph for graphs in collected for graph in graphs.partition_graphs]
    for trace in traces:
        reader = _Reader(trace.graph, names, loops)
        own = list(filter(reader.owns, partitions)) or _match_unoptimized(collected, trace)
        if own:
            return reader.read(_with_linked(own, partitions))
    return None


def _match_unoptimized(collected: list[Any], trace: Any) -> list[Any]:
    """Find a function's partitions by its graph before optimization.

    This serves a function with too few names for `_Reader.owns`, such as one that only calls XLA.
    """
    ops = {op.name for op in trace.graph.get_operations() if op.type != "Placeholder"}
    for graphs in reversed(collected):
        nodes = {node.name for node in graphs.pre_optimization_graph.node if node.op[0] != "_"}
        if 2 * len(ops & nodes) > max(len(ops), len(nodes)):
            return list(graphs.partition_graphs)
    return []


def _with_linked(own: list[Any], partitions: list[Any]) -> list[Any]:
    """Return these partitions, and those that exchange tensors with them."""

    def edges(graph: Any) -> set[bytes]:
        return {node.attr["tensor_name"].s for node in graph.node if "tensor_name" in node.attr}

    known = set[bytes]().union(*map(edges, own))
    return [graph for graph in partitions if known & edges(graph) or graph in own]


def probe(trace: Any, names: LayerNames, loops: Loops) -> StepOps | None:
    """Have TensorFlow place a step without running it, and read the result.

    Graphs are collected only at a function's first call. So the step is put in a new function, in a
    branch that is never taken: weights, random state and data stay untouched.
    """
    optional = tf.experimental.Optional
    signature = trace.structured_input_signature
    leaves = tf.nest.flatten(signature)
    if not all(map(_can_be_stood_in_for, leaves)):
        return None
    no_inputs = optional.empty(tuple(leaf for leaf in leaves if isinstance(leaf, tf.TypeSpec)))
    if private.variant(no_inputs) is None:
        return None

    def never_run(inputs: Any) -> Any:
        def step() -> Any:
            values = iter(inputs.get_value())
            filled = [next(values) if isinstance(leaf, tf.TypeSpec) else leaf for leaf in leaves]
            args, kwargs = tf.nest.pack_sequence_as(signature, filled)
            outputs = tf.nest.flatten(trace(*args, **kwargs), expand_composites=True)
            # Returned, so that the optimizer does not prune what leads to them.
            return private.variant(optional.from_value(tuple(filter(tf.is_tensor, outputs))))

        return tf.cond(inputs.has_value(), step, lambda: private.variant(optional.empty(None)))

    function = tf.function(never_run, autograph=False).get_concrete_function(no_inputs)
    private.collect_graphs()
    try:
        function(no_inputs)
    finally:
        collected = private.collected_graphs()
    return read(collected, [function], names, loops)


def _can_be_stood_in_for(argument: Any) -> bool:
    """Whether a probe can pass this. A trace keeps no Python object, and a variable is no value."""
    return type(argument).__name__ not in ("UnknownArgument", "VariableSpec")


class _Reader:
    """Reads the placed partitions of one traced function."""

    def __init__(self, graph: Any, names: LayerNames, loops: Loops) -> None:
        self._traced = dict(walk(graph))
        self._loops = loops
        self._names = names

    def owns(self, partition: Any) -> bool:
        """Whether the partition belongs to this function.

        Lone eager ops are collected too, and so are the functions that an input pipeline calls
        meanwhile. Those can land in the step's own entry, or split it, so only names can tell.
        """
        named = [_INLINED.sub("", node.name) for node in partition.node if node.op[0] != "_"]
        scoped = [name for name in named if "/" in name and not name.startswith("Func/")]
        known = sum(name in self._traced for name in scoped)
        return known >= max(_MIN_MATCHING_NAMES, len(scoped) / 4)

    def read(self, partitions: Any) -> StepOps:
        """Count the partitions' GPU ops, and describe those on the host."""
        step_ops = StepOps()
        nodes = [node for graph in partitions for node in graph.node]
        host: dict[str, HostOp] = {}
        launched = []
        for node in nodes:
            dtype = node.attr["T"].type if "T" in node.attr else None
            if node.op in PYTHON_OPS or is_cpu(node.device):
                if node.op[0] != "_" or not is_structural(node.op):
                    host[node.name] = self._host_op(node)
            elif node.op.endswith("PartitionedCall") and (call := self._origin(node.name)):
                if graph := private.inner_graph(call.op.graph, call.op.get_attr("f").name):
                    step_ops.compiled(graph)  # only XLA's calls are left after inlining
            elif computes(node.op, dtype):
                launched.append(self._gpu_op(node))
                step_ops.count_gpu_op(node.op, dtype, launched[-1].repeats)
            elif dtype == tf.int32.as_datatype_enum and self._is_large_and_on_host(node):
                host[node.name] = replace(self._host_op(node), in_host_memory=True)
        self._add_copies(nodes, host)
        step_ops.host = list(host.values())
        is_mostly_xla = 2 * sum(op.repeats for op in launched) < step_ops.gpu_ops
        step_ops.launched = None if is_mostly_xla else launched
        return step_ops

    def _gpu_op(self, node: Any) -> GpuOp:
        traced = self._origin(node.name)
        in_step = self._loops.in_step(traced) if traced else None
        return GpuOp(
            in_step,
            layer=self._names.in_scope(node.name.split("/")[:-1]),
            repeats=self._loops.repeats(in_step) if in_step else 1,
            backward="gradient" in node.name,
            in_open_loop=in_step is not None and self._loops.in_open_loop(in_step),
        )

    def _is_large_and_on_host(self, node: Any) -> bool:
        """Whether an int32 node of the GPU's computes in host memory, on more than shapes."""
        traced = None if is_structural(node.op) else self._origin(node.name)
        tensors = (*traced.op.inputs, *traced.op.outputs) if traced else ()
        is_large = any(Value.of(tensor).elements >= _MIN_INT32_ELEMENTS for tensor in tensors)
        return is_large and int32_stays_on_host(node.op)

    def _host_op(self, node: Any) -> HostOp:
        """Describe a node, with the shapes and the stack of the traced op that it comes from."""
        traced = self._origin(node.name)
        layer = self._names.in_scope(node.name.split("/")[:-1])
        op_type = _VARIANT.sub("", node.op)
        if traced is None:
            values = [Value(tf.as_dtype(d[0]).name, None, 0) for d in _dtypes(node).values() if d]
            return HostOp(
                type=op_type,
                values=values,
                dtypes=_dtypes(node),
                frames=[],
                layer=layer,
                backward="gradient" in node.name,
            )
        op = traced.op
        chain = (*traced.callers, traced.op)
        frames, backward = frames_of(traced) if node.op != "Const" else ([], False)
        in_step = self._loops.in_step(traced)
        if op.type.endswith("PartitionedCall"):
            op_type = "tf.function" if node.op == op.type else op_type
        elif not (is_structural(node.op) or is_structural(op.type) or node.op.startswith("_Fused")):
            op_type = op.type  # the name that the user knows, whatever it was rewritten to
        return HostOp(
            type=op_type,
            values=[Value.of(tensor) for tensor in (*op.inputs, *op.outputs)],
            dtypes=_dtypes(op.node_def if op_type == op.type else node),
            frames=frames,
            layer=layer,
            backward=backward,
            pinned=any(is_cpu(link.device) for link in chain),
            callback=PYTHON_OPS.get(node.op),
            from_gpu=not is_cpu(node.device) and len(op.inputs) > 0,
            traced=in_step,
            repeats=self._loops.repeats(in_step) if in_step else 1,
            runs=self._loops.runs(in_step) if in_step else None,
        )

    def _add_copies(self, nodes: list[Any], host: dict[str, HostOp]) -> None:
        """Charge each copy between a GPU and the host to the host op at its end."""
        sources = {n.attr["tensor_name"].s: n.input[0] for n in nodes if n.op == "_Send"}
        arriving = {}
        for node in nodes:
            if node.op == "_Send" and is_cpu(node.device):
                producer = host.get(node.input[0].partition(":")[0])
                if producer and not is_cpu(node.attr["recv_device"].s.decode()):
                    producer.up_bytes += self._bytes(node.input[0])
            elif node.op == "_Recv" and is_cpu(node.device):
                source = sources.get(node.attr["tensor_name"].s)  # None: it was in host memory
                if source and not is_cpu(node.attr["send_device"].s.decode()):
                    arriving[node.name] = self._bytes(source)
        for node in nodes:
            for name in node.input if node.name in host else ():
                if name in arriving:
                    host[node.name].from_gpu = True
                    host[node.name].down_bytes += arriving[name]
                    arriving[name] = 0  # one copy serves all its readers

    def _bytes(self, tensor: str) -> int:
        """Return the size of the tensor with this name, or 0 if it is not known."""
        name, _, index = tensor.partition(":")
        if name.startswith("Func/") and (argument := re.match(r"Func/(.*)/input/_\d+$", name)):
            # An inlined call's input has no traced op, but a call with one input is clear.
            call = self._origin(argument[1])
            inputs = list(call.op.inputs) if call else []
            return Value.of(inputs[0]).bytes if len(inputs) == 1 else 0
        traced = self._origin(name)
        outputs = traced.op.outputs if traced else ()
        return Value.of(outputs[int(index or 0)]).bytes if int(index or 0) < len(outputs) else 0

    def _origin(self, name: str) -> TracedOp | None:
        """Find the traced op that a node comes from. The optimizer adds to names as it rewrites."""
        name = _REWRITTEN.sub("", _INLINED.sub("", name))
        if name not in self._traced and (plain := _RENUMBERED.sub("", name)) in self._traced:
            name = plain
        while name and name not in self._traced:
            name = name[: max(name.rfind("/"), name.rfind("-"), 0)]
        return self._traced.get(name)


def _dtypes(node: Any) -> Mapping[str, list[int]]:
    """Return the dtypes in each of a node's attributes."""
    return {
        name: [value.type] if value.type else list(value.list.type)
        for name, value in node.attr.items()
    }

"""Translating a policy's jaxpr to ONNX, so that no part of the policy is written twice."""

import string
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.typing import DTypeLike
from onnx import helper, numpy_helper

from ddpg_jax.algorithm.policy import Policy
from ddpg_jax.backends.programs import shaped_for
from ddpg_jax.backends.types import AnyArray, PyTree
from ddpg_jax.errors import InputError
from ddpg_jax.runs.storage.files import VERSION
from ddpg_jax.spaces.packing import Part
from ddpg_jax.spaces.specs import is_float

# The name of a tensor in the graph if it depends on the input, and otherwise a constant array.
type _Value = str | AnyArray

# Old enough for the runtimes of recent years.
_OPSET = 18
# Stands for the batch size in the trace: a prime above any width. A symbolic size would turn every
# slice into a gather.
_BATCH = 1_048_583
_ELEMENTWISE = {
    **{name: name.title() for name in ["abs", "add", "and", "cos", "div", "erf", "exp", "log"]},
    **{name: name.title() for name in ["max", "min", "mul", "neg", "not", "or", "pow", "sign"]},
    **{name: name.title() for name in ["sin", "sqrt", "sub", "tanh"]},
    **{"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less"},
    **{"copy": "Identity", "stop_gradient": "Identity", "logistic": "Sigmoid"},
}
_ONE = np.float32(1)
# Primitives that take several ONNX operators, or take their inputs in another order.
_COMPOSED: dict[str, Callable[..., str]] = {
    "erfc": lambda node, x: node("Sub", _ONE, node("Erf", x)),
    "expm1": lambda node, x: node("Sub", node("Exp", x), _ONE),
    "log1p": lambda node, x: node("Log", node("Add", x, _ONE)),
    "ne": lambda node, x, y: node("Not", node("Equal", x, y)),
    "rsqrt": lambda node, x: node("Reciprocal", node("Sqrt", x)),
    "select_n": lambda node, which, no, yes: node("Where", which, yes, no),
    "square": lambda node, x: node("Mul", x, x),
}


def model_of(policy: Policy) -> onnx.ModelProto:
    """Returns an ONNX model with an input for each part of the observation, and output `action`."""
    parts = policy.observations.parts

    def act(*arrays: jax.Array) -> jax.Array:
        return policy.act(policy.observations.join(arrays, (_BATCH,)))

    shapes = [jax.ShapeDtypeStruct((_BATCH, *part.shape), part.read_as) for part in parts]
    with shaped_for("cpu"):  # So that the file is the same wherever it is written.
        traced = jax.make_jaxpr(act)(*shapes)
    graph, (action,) = _Graph(parts[0].path), policy.actions.parts
    inputs = [graph.cast(part.path, part.read_as) for part in parts]
    (output,) = graph.translate(traced.jaxpr, [*traced.consts, *inputs])
    output = graph.cast(output, _onnx_dtype(action))
    graph.nodes.append(helper.make_node("Identity", [output], ["action"]))

    declared = [_value_info(part) for part in parts], [_value_info(action)]
    model = helper.make_model_gen_version(
        helper.make_graph(graph.nodes, "policy", *declared, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        producer_name="ddpg-jax",
    )
    helper.set_model_props(model, {"format_version": str(VERSION)})
    return model


class _Graph:
    """An ONNX graph under construction. Whatever does not depend on the input is folded."""

    def __init__(self, first_input: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._batch_size = self.node("Shape", first_input, end=1)

    def node(self, operator: str, *values: _Value, **attributes: Any) -> str:
        """Adds a node, and returns the name of its output."""
        name, inputs = f"{operator}_{len(self.nodes)}", list(map(self._name, values))
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def cast(self, value: _Value, dtype: DTypeLike) -> str:
        return self.node("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def translate(self, jaxpr: Jaxpr, values: Sequence[_Value]) -> list[_Value]:
        """Adds a jaxpr's equations, given its constants and inputs, and returns its outputs."""
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))

        def read(variable: Any) -> _Value:
            is_literal = isinstance(variable, Literal)
            return np.asarray(variable.val, variable.aval.dtype) if is_literal else known[variable]

        for equation in jaxpr.eqns:
            results = self._translate_equation(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _translate_equation(self, equation: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
        primitive, params = equation.primitive, equation.params
        if primitive.name in ("jit", "custom_jvp_call", "custom_vjp_call"):
            inner = params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]
            return self.translate(inner.jaxpr, [*inner.consts, *inputs])
        outs: list[Any] = [variable.aval for variable in equation.outvars]
        sizes = [size for out in outs for size in out.shape]
        if not any(isinstance(x, str) for x in inputs) and not any(map(_has_batch, sizes)):
            results = primitive.bind(*inputs, **params)
            return results if primitive.multiple_results else [results]
        if primitive.name == "split":
            ends, axis = np.cumsum(params["sizes"]), _ints([params["axis"]])
            pairs = zip(ends - params["sizes"], ends, strict=True)
            return [self.node("Slice", inputs[0], _ints([a]), _ints([b]), axis) for a, b in pairs]
        return [self._translate_primitive(equation, inputs, outs[0])]

    def _translate_primitive(self, equation: JaxprEqn, inputs: list[_Value], out: Any) -> str:
        """Adds the nodes for an equation that has one output, of the abstract value `out`."""
        name, params = equation.primitive.name, equation.params
        avals: list[Any] = [variable.aval for variable in equation.invars]
        match name:
            case _ if name in _ELEMENTWISE:
                return self.node(_ELEMENTWISE[name], *inputs)
            case _ if name in _COMPOSED:
                return _COMPOSED[name](self.node, *inputs)
            case "integer_pow":
                return self.node("Pow", *inputs, np.array(params["y"], out.dtype))
            case "convert_element_type":
                return self.cast(inputs[0], out.dtype)
            case "reshape" | "squeeze" if params.get("dimensions") is None or name == "squeeze":
                return self._reshaped(inputs[0], out.shape)
            case "broadcast_in_dim":
                sizes = dict(zip(params["broadcast_dimensions"], avals[0].shape, strict=True))
                aligned = self._reshaped(inputs[0], [sizes.get(i, 1) for i in range(out.ndim)])
                return self.node("Expand", aligned, self._shape(out.shape))
            case "transpose":
                return self.node("Transpose", *inputs, perm=params["permutation"])
            case "concatenate":
                return self.node("Concat", *inputs, axis=params["dimension"])
            case "slice":
                ends = (self._shape(params[end]) for end in ("start_indices", "limit_indices"))
                steps = _ints(params["strides"] or [1] * out.ndim)
                return self.node("Slice", *inputs, *ends, _ints(range(out.ndim)), steps)
            case "reduce_sum" | "reduce_max" | "reduce_min":
                if not params["axes"]:  # ONNX takes no axes to mean all of them.
                    return self.node("Identity", *inputs)
                operator = name.title().replace("_", "")
                return self.node(operator, *inputs, _ints(params["axes"]), keepdims=0)
            case "argmax":
                indices = self.node("ArgMax", *inputs, axis=params["axes"][0], keepdims=0)
                return self.cast(indices, out.dtype)
            case "dot_general":
                return self._dot_general(inputs, avals, params["dimension_numbers"])
        raise InputError(
            f"This actor uses JAX's `{name}`, which has no translation to ONNX here. "
            f"Export it as safetensors."
        )

    def _dot_general(self, inputs: list[_Value], avals: list[Any], dimensions: PyTree) -> str:
        (left_rank, right_rank), (contracting, batch) = (x.ndim for x in avals), dimensions
        is_last_with_first = tuple(map(tuple, contracting)) == ((left_rank - 1,), (0,))
        if is_last_with_first and not batch[0] and right_rank < 3:
            return self.node("MatMul", *inputs)
        left = string.ascii_lowercase[:left_rank]
        paired = {j: left[i] for pair in (contracting, batch) for i, j in zip(*pair, strict=True)}
        right = "".join(paired.get(j, string.ascii_lowercase[-1 - j]) for j in range(right_rank))
        free = (letter for letter in left + right if letter not in paired.values())
        result = "".join([*(left[i] for i in batch[0]), *free])
        return self.node("Einsum", *inputs, equation=f"{left},{right}->{result}")

    def _reshaped(self, value: _Value, shape: Sequence[int]) -> _Value:
        if not isinstance(value, str):
            return np.reshape(value, shape)
        return self.node("Reshape", value, _ints([-1 if _has_batch(n) else n for n in shape]))

    def _shape(self, sizes: Sequence[int]) -> str:
        """Adds a tensor that holds a shape, with the real batch size in place of `_BATCH`."""

        def size(n: int) -> _Value:
            if not _has_batch(n):
                return _ints([n])
            return self.node("Mul", self._batch_size, _ints([n // _BATCH]))

        return self.node("Concat", *map(size, sizes), axis=0)

    def _name(self, value: _Value) -> str:
        """Returns a value's name in the graph, after adding it if it is a constant."""
        if isinstance(value, str):
            return value
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def _has_batch(size: int) -> bool:
    return size >= _BATCH and size % _BATCH == 0


def _ints(values: Iterable[int]) -> np.ndarray:
    return np.array(list(values), np.int64)


def _onnx_dtype(part: Part) -> np.dtype:
    return np.dtype(np.float32) if is_float(part.dtype) else part.dtype


def _value_info(part: Part) -> onnx.ValueInfoProto:
    dtype = helper.np_dtype_to_tensor_dtype(_onnx_dtype(part))
    return helper.make_tensor_value_info(part.path, dtype, ["batch", *part.shape])

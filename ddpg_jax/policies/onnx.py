"""Translating a policy's traced computation to ONNX, so that none of it is written twice."""

import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import Literal
from onnx import helper, numpy_helper

from ddpg_jax.algorithm.policy import Policy
from ddpg_jax.backends.programs import shaped_for
from ddpg_jax.errors import InputError
from ddpg_jax.runs.storage.files import VERSION
from ddpg_jax.spaces.packing import Part
from ddpg_jax.spaces.specs import is_float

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
    """It has an input for each part of the observation, and the output `action`."""
    parts = policy.observations.parts

    def act(*arrays: jax.Array) -> jax.Array:
        return policy.act(policy.observations.join(arrays, (_BATCH,)))

    shapes = [jax.ShapeDtypeStruct((_BATCH, *part.shape), part.read_as) for part in parts]
    with shaped_for("cpu"):  # So that the file is the same wherever it is written.
        traced = jax.make_jaxpr(act)(*shapes)
    graph, (action,) = _Graph(parts[0].path), policy.actions.parts
    inputs = [graph.cast(part.path, part.read_as) for part in parts]
    (output,) = graph.translate(traced.jaxpr, [*traced.consts, *inputs])
    graph.nodes.append(
        helper.make_node("Identity", [graph.cast(output, _dtype(action))], ["action"])
    )

    declared = [_declared(part) for part in parts], [_declared(action)]
    model = helper.make_model_gen_version(
        helper.make_graph(graph.nodes, "policy", *declared, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        producer_name="ddpg-jax",
    )
    helper.set_model_props(model, {"format_version": str(VERSION)})
    return model


class _Graph:
    """A value is the name of a tensor that depends on the input, or else a constant array."""

    def __init__(self, first_input: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._batch_size = self.node("Shape", first_input, end=1)

    def node(self, operator: str, *values: Any, **attributes: Any) -> str:
        name = f"{operator}_{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(operator, [*map(self._name, values)], [name], **attributes)
        )
        return name

    def cast(self, value: Any, dtype: Any) -> str:
        return self.node("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def translate(self, jaxpr: Any, values: Sequence[Any]) -> list[Any]:
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))

        def read(variable: Any) -> Any:
            is_literal = isinstance(variable, Literal)
            return np.asarray(variable.val, variable.aval.dtype) if is_literal else known[variable]

        for equation in jaxpr.eqns:
            results = self._results(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _results(self, equation: Any, inputs: list[Any]) -> list[Any]:
        primitive, params = equation.primitive, equation.params
        if primitive.name in ("jit", "custom_jvp_call", "custom_vjp_call"):
            inner = params.get("jaxpr", params.get("call_jaxpr"))
            return self.translate(inner.jaxpr, [*inner.consts, *inputs])
        sizes = [size for variable in equation.outvars for size in variable.aval.shape]
        if not any(isinstance(x, str) for x in inputs) and not any(map(_has_batch, sizes)):
            results = primitive.bind(*inputs, **params)
            return results if primitive.multiple_results else [results]
        if primitive.name == "split":
            ends, axis = np.cumsum(params["sizes"]), _ints([params["axis"]])
            pairs = zip(ends - params["sizes"], ends, strict=True)
            return [self.node("Slice", inputs[0], _ints([a]), _ints([b]), axis) for a, b in pairs]
        before = [variable.aval for variable in equation.invars]
        return [self._result(primitive.name, params, inputs, before, equation.outvars[0].aval)]

    def _result(self, name: str, params: Any, inputs: list[Any], before: Any, after: Any) -> str:
        match name:
            case _ if name in _ELEMENTWISE:
                return self.node(_ELEMENTWISE[name], *inputs)
            case _ if name in _COMPOSED:
                return _COMPOSED[name](self.node, *inputs)
            case "integer_pow":
                return self.node("Pow", *inputs, np.array(params["y"], after.dtype))
            case "convert_element_type":
                return self.cast(inputs[0], after.dtype)
            case "reshape" | "squeeze" if params.get("dimensions") is None or name == "squeeze":
                return self._reshaped(inputs[0], after.shape)
            case "broadcast_in_dim":
                sizes = dict(zip(params["broadcast_dimensions"], before[0].shape, strict=True))
                aligned = self._reshaped(inputs[0], [sizes.get(i, 1) for i in range(after.ndim)])
                return self.node("Expand", aligned, self._shape(after.shape))
            case "transpose":
                return self.node("Transpose", *inputs, perm=params["permutation"])
            case "concatenate":
                return self.node("Concat", *inputs, axis=params["dimension"])
            case "slice":
                ends = (self._shape(params[end]) for end in ("start_indices", "limit_indices"))
                steps = _ints(params["strides"] or [1] * after.ndim)
                return self.node("Slice", *inputs, *ends, _ints(range(after.ndim)), steps)
            case "reduce_sum" | "reduce_max" | "reduce_min":
                if not params["axes"]:  # ONNX takes no axes to mean all of them.
                    return self.node("Identity", *inputs)
                operator = name.title().replace("_", "")
                return self.node(operator, *inputs, _ints(params["axes"]), keepdims=0)
            case "argmax":
                places = self.node("ArgMax", *inputs, axis=params["axes"][0], keepdims=0)
                return self.cast(places, after.dtype)
            case "dot_general":
                return self._product(inputs, before[0].ndim, before[1].ndim, params)
        raise InputError(
            f"This actor uses JAX's `{name}`, which has no translation to ONNX here. "
            f"Export it as safetensors."
        )

    def _product(self, inputs: list[Any], left_rank: int, right_rank: int, params: Any) -> str:
        summed, shared = params["dimension_numbers"]
        is_last_with_first = tuple(map(tuple, summed)) == ((left_rank - 1,), (0,))
        if is_last_with_first and not shared[0] and right_rank < 3:
            return self.node("MatMul", *inputs)
        left = string.ascii_lowercase[:left_rank]
        paired = {j: left[i] for pair in (summed, shared) for i, j in zip(*pair, strict=True)}
        right = "".join(paired.get(j, string.ascii_lowercase[-1 - j]) for j in range(right_rank))
        free = (letter for letter in left + right if letter not in paired.values())
        result = "".join([*(left[i] for i in shared[0]), *free])
        return self.node("Einsum", *inputs, equation=f"{left},{right}->{result}")

    def _reshaped(self, value: Any, shape: Sequence[Any]) -> Any:
        if not isinstance(value, str):
            return np.reshape(value, shape)
        return self.node("Reshape", value, _ints([-1 if _has_batch(n) else n for n in shape]))

    def _shape(self, sizes: Sequence[Any]) -> str:
        def size(n: Any) -> Any:
            if not _has_batch(n):
                return _ints([n])
            return self.node("Mul", self._batch_size, _ints([n // _BATCH]))

        return self.node("Concat", *map(size, sizes), axis=0)

    def _name(self, value: Any) -> str:
        if not isinstance(value, str):
            name = f"constant_{len(self.constants)}"
            self.constants.append(numpy_helper.from_array(np.asarray(value), value := name))
        return value


def _has_batch(size: int) -> bool:
    return size >= _BATCH and size % _BATCH == 0


def _ints(values: Any) -> np.ndarray:
    return np.array(list(values), np.int64)


def _dtype(part: Part) -> np.dtype:
    return np.dtype(np.float32) if is_float(part.dtype) else part.dtype


def _declared(part: Part) -> onnx.ValueInfoProto:
    dtype = helper.np_dtype_to_tensor_dtype(_dtype(part))
    return helper.make_tensor_value_info(part.path, dtype, ["batch", *part.shape])

"""Checks the package's jaxtyping annotations on every call that the tests make.

Only shapes and dtypes are checked, so NumPy's arrays and `eval_shape`'s results pass for JAX's.
Arguments are checked after the call, so that bad input still gets the package's own error.
"""

import dataclasses
import functools
import inspect
import typing

import jaxtyping

_axes_context = functools.partial(jaxtyping.jaxtyped, "context")


class ShapeError(AssertionError):
    pass


def install(package):
    """Call it before the package is imported."""
    # jaxtyping's own decorator would slow down every function, with arrays or without.
    jaxtyping.jaxtyped = lambda typechecker: checked
    jaxtyping.install_import_hook(package, None)


def checked(function):
    """`function`, checking its arguments and its result, or itself if it has nothing to check."""
    if not inspect.isfunction(function) or ".kernels.device." in function.__module__:
        return function
    hints = {name: x for name, x in function.__annotations__.items() if _has_shapes(x)}
    if not hints:
        return function
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checking(*args, **kwargs):
        result = function(*args, **kwargs)
        values = signature.bind(*args, **kwargs).arguments | {"return": result}
        with _axes_context():
            for name in (name for name in hints if name in values):
                _check(values[name], hints[name], f"{function.__qualname__}: {name}")
        return result

    return checking


def _check(value, hint, where, leading=False):
    hint = _unaliased(hint)
    if _is_array(hint):
        if hasattr(value, "dtype") and not isinstance(value, _any_array(hint, leading)):
            raise ShapeError(f"{where} is {value.dtype}{list(value.shape)}, not {hint.__name__}")
    elif fields := _fields(hint):
        with _axes_context():  # A record may be stacked over members or steps.
            for name, field in fields.items() if isinstance(value, hint) else ():
                _check(getattr(value, name), field, f"{where}.{name}", leading=True)
    elif typing.get_origin(hint) is tuple:
        parts = typing.get_args(hint)
        if isinstance(value, tuple) and ... not in parts:
            for item, part in zip(value, parts, strict=True):
                _check(item, part, where, leading)
    else:
        for part in filter(_has_shapes, _alternatives(hint)):
            _check(value, part, where, leading)


def _is_array(hint):
    return isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray)


def _alternatives(hint):
    """Of `X | None`."""
    parts = typing.get_args(hint)
    return parts if type(None) in parts and len(parts) == 2 else ()


def _unaliased(hint):
    return _unaliased(hint.__value__) if isinstance(hint, typing.TypeAliasType) else hint


def _has_shapes(hint):
    hint = _unaliased(hint)
    parts = typing.get_args(hint) if typing.get_origin(hint) is tuple else _alternatives(hint)
    return _is_array(hint) or bool(_fields(hint)) or any(map(_has_shapes, parts))


def _fields(hint):
    """The array fields of a named tuple or a dataclass."""
    if not isinstance(hint, type) or not (
        dataclasses.is_dataclass(hint) or issubclass(hint, tuple)
    ):
        return {}
    return _array_fields(hint)


@functools.cache
def _array_fields(record):
    return {name: x for name, x in inspect.get_annotations(record).items() if _has_shapes(x)}


@functools.cache
def _any_array(hint, leading):
    is_fixed = leading and hint.index_variadic is None
    return hint.dtype[typing.Any, f"... {hint.dim_str}" if is_fixed else hint.dim_str]

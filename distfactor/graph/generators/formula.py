"""Formulas in x and y. They are parsed and evaluated as array arithmetic, and never executed as code."""

import ast
import functools
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ..._typing import Array
from ...errors import InputError

_OPERATORS: dict[type, Any] = {
    **{ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide, ast.Pow: np.power},
    **{ast.FloorDiv: np.floor_divide, ast.Mod: np.mod, ast.USub: np.negative, ast.UAdd: np.positive},
    **{ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater, ast.GtE: np.greater_equal},
    **{ast.Eq: np.equal, ast.NotEq: np.not_equal},
    **{ast.And: np.logical_and, ast.Or: np.logical_or, ast.Not: np.logical_not},
}
_FUNCTIONS = {"min": np.minimum, "max": np.maximum, "abs": np.abs} | {
    name: getattr(np, name) for name in ("exp", "log", "sqrt", "sin", "cos", "floor")
}


@dataclass(frozen=True)
class Formula:
    """A function of the arrays x and y, defined by `text` in a subset of Python's expression syntax."""

    text: str

    def __call__(self, x: Array, y: Array) -> Array:
        try:
            with np.errstate(all="ignore"):  # the unselected branch of a conditional may divide by zero
                expression = ast.parse(self.text.strip(), mode="eval").body
                return _evaluate_node(expression, {"x": x, "y": y, "pi": np.pi})
        except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError) as error:
            cause = error.args[0] if error.args else "it is nested too deeply"
            raise InputError(
                f"Cannot parse or evaluate the formula {self.text[:200]!r}: {cause}. "
                "The supported syntax is numbers, x, y, pi, + - * / **, comparisons, 'A if C else B' and "
                f"{', '.join(_FUNCTIONS)}."
            ) from None


def _evaluate_node(node: ast.expr, variables: dict[str, Any]) -> Array:
    """Evaluate the syntax tree `node` with `variables` in float64. Unsupported syntax raises `ValueError`."""

    def apply_operator(operator: ast.AST, *operands: ast.expr) -> Any:
        """Evaluate `operands`, and apply the NumPy function of `operator` to their values."""
        if type(operator) not in _OPERATORS:
            raise ValueError(f"the operator in {ast.unparse(node)} is not supported")
        function = _OPERATORS[type(operator)]
        values = [_evaluate_node(operand, variables) for operand in operands]
        return function(*values) if len(values) == 1 else functools.reduce(function, values)

    match node:
        case ast.Constant(value=int() | float() as number):
            result: Any = number
        case ast.Name(id=name) if name in variables:
            result = variables[name]
        case ast.UnaryOp():
            result = apply_operator(node.op, node.operand)
        case ast.BinOp():
            result = apply_operator(node.op, node.left, node.right)
        case ast.BoolOp():
            result = apply_operator(node.op, *node.values)
        case ast.Compare():
            pairs = zip(node.ops, pairwise([node.left, *node.comparators]), strict=True)
            result = functools.reduce(np.logical_and, [apply_operator(operator, *pair) for operator, pair in pairs])
        case ast.IfExp():
            result = np.where(*(_evaluate_node(child, variables) for child in (node.test, node.body, node.orelse)))
        case ast.Call(func=ast.Name(id=name), keywords=[]) if (
            name in _FUNCTIONS and len(node.args) == _FUNCTIONS[name].nin
        ):
            result = _FUNCTIONS[name](*(_evaluate_node(argument, variables) for argument in node.args))
        case _:
            raise ValueError(f"{ast.unparse(node)[:60]} is not supported")
    return np.asarray(result, np.float64)

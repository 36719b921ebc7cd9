"""Parse the lists, objects and numbers that JSON, pandas and NumPy write into one cell of a CSV file."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from typing import Any

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_SCALAR = rf"{_QUOTED}|[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|True|False|None"
# NumPy puts no commas between items, and names the type of each scalar in a list.
_ITEM = re.compile(rf"\s*(?:np\.\w+\(({_SCALAR})\)|(?:np\.)?({_SCALAR})_?)(?:\s*,|\s|$)", re.DOTALL)
_BRACKETS = re.compile(r"\[(.*)\]|\{(.*)\}|\((.*,.*|)\)|set\(()\)", re.DOTALL)


def as_list(value: Any) -> list[Any] | None:
    """Parse a list as JSON, pandas or NumPy writes it into a cell. Return None if the cell holds no list."""
    if isinstance(value, list):
        return value
    brackets = _BRACKETS.fullmatch(value.strip()) if isinstance(value, str) else None
    if not brackets:
        return None
    with suppress(ValueError, RecursionError):
        parsed = json.loads(value)
        if isinstance(parsed, list):
            return parsed
    inside, position, items = brackets[brackets.lastindex or 0].strip(), 0, []
    with suppress(ValueError, SyntaxError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about backslashes that escape nothing
        while item := _ITEM.match(inside, position):
            items.append(ast.literal_eval(item[1] or item[2]))
            position = item.end()
    return items if position == len(inside) else None


def looks_like_a_list(value: Any) -> bool:
    """Return whether a string was meant as a list, even one that is cut short or whose items lack quotes."""
    return isinstance(value, str) and bool(re.match(r"""\[['"].*['"][\s,]|\[[^\]]*(,|\.\.\.)[^\]]*\]$""", value, re.S))


def as_number(value: Any) -> float | None:
    """Return a cell's value as a finite number, or None."""
    with suppress(TypeError, ValueError, OverflowError):
        number = float(value)
        return number if math.isfinite(number) else None
    return None


class _ArraysAsLists(ast.NodeTransformer):
    """Turns `array([12], dtype=int32)`, which pandas writes into a CSV cell, into `[12]`."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        return node.args[0] if node.args else node


def parse_cell(cell: Any) -> Any:
    """Parse a cell with a JSON or Python list or dict of strings or spans. Return others, such as `[1]`, as is."""
    if isinstance(cell, str) and re.match(r"""\s*(\[\s*\]|[\[{\s]+['"]|\[\s*(array\()?[\[(]\s*\d+,)""", cell):
        with suppress(ValueError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return ast.literal_eval(_ArraysAsLists().visit(ast.parse(cell.strip(), mode="eval")))
    return cell

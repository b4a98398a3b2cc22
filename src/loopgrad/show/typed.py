"""Formulas typed as text. They are parsed, and only what is listed here is carried out."""

import ast
import difflib
import operator
import re
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from rich.cells import cell_len

from loopgrad import functions
from loopgrad.graph import ops
from loopgrad.graph.source import TracingError
from loopgrad.show.names import Names

LONGEST = 20_000  # characters
DEEPEST = 200
_UNARY = "square abs sign floor"  # beside every smooth function that has a record
_OURS = "sigmoid relu softplus softmax log_softmax logsumexp"
FUNCTIONS: dict[str, Any] = {
    "ln": {1: np.log},
    "sum": {1: np.sum, 2: np.sum},
    "mean": {1: np.mean, 2: np.mean},
    "norm": {1: np.linalg.norm},
    "max": {1: np.max, 2: np.maximum},
    "min": {1: np.min, 2: np.minimum},
    "where": {3: np.where},
    "cross_entropy": {2: functions.cross_entropy},
}
"""By name, and by the number of arguments."""
FUNCTIONS |= {op.name: {f.nin: f} for f, op in ops.UFUNCS.items() if op.save_for_backward}
FUNCTIONS |= {name: {1: getattr(np, name)} for name in _UNARY.split()}
FUNCTIONS |= {name: {2: getattr(np, name)} for name in ("maximum", "minimum", "dot", "outer")}
FUNCTIONS |= {name: {1: getattr(functions, name)} for name in _OURS.split()}
CONSTANTS = {"pi": np.pi, "e": np.e}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.MatMult: np.matmul,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_SPELLINGS = {
    "^": "**",
    "×": "*",
    "·": "*",
    "÷": "/",
    "−": "-",
    "²": "**2",
    "³": "**3",
    "\t": " ",
    "\xa0": " ",
}
_STATEMENT = re.compile(r"[^;\r\n\s][^;\r\n]*")


class FormulaError(ValueError):
    """A mistake in typed text. Its message shows the text, with a mark under the place."""


def _real(x: Any) -> Any:
    """Arithmetic is done in floats, which cannot wrap round."""
    return x if getattr(x, "dtype", np.dtype(int)).kind == "f" else np.float64(x)


def _index(x: Any) -> Any:
    return int(x) if isinstance(x, float) and x.is_integer() else x


@dataclass
class _Statement:
    """``name = expression``, or a bare expression."""

    text: str

    def __post_init__(self) -> None:
        spelled = [_SPELLINGS.get(c, c) for c in self.text]
        self._source = "".join(spelled)
        self._origin = [i for i, part in enumerate(spelled) for _ in part] + [len(self.text)]
        try:
            with warnings.catch_warnings(action="ignore"):
                (tree,) = ast.parse(self._source).body or [None]  # type: ignore[list-item]
        except SyntaxError as error:
            self._fail_at(
                min((error.offset or len(self._source) + 1) - 1, len(self._source)), 0, self._cause(error)
            )
        except (RecursionError, MemoryError, ValueError):
            self._fail_at(0, 0, "this formula is nested too deeply, or is not text")
        self.name: str | None = None
        if isinstance(tree, ast.Assign):
            if len(tree.targets) > 1 or not isinstance(tree.targets[0], ast.Name):
                self.fail(tree.targets[-1], "only one name may stand before =; separate statements with ;")
            self.name = tree.targets[0].id
        elif not isinstance(tree, ast.Expr):
            self._fail_at(0, len(self._source), "write name = formula")
        self.tree: ast.expr = tree.value

    def _cause(self, error: SyntaxError) -> str:
        at = (error.offset or 0) - 1
        if "never closed" in error.msg or "unmatched" in error.msg or "does not match" in error.msg:
            return error.msg
        if (
            "literal" in error.msg
            or "comma" in error.msg
            or re.match(r"[\w)]\s+[\w(]", self._source[: at + 1][-3:])
        ):
            return "an operator is missing here; a product needs *, as in 2*x"
        if at < 0 or at >= len(self._source.rstrip()):
            return "the formula ends too early"
        return "only one name may stand before =" if "assign" in error.msg else "this was not expected here"

    def fail(self, node: ast.expr, message: str) -> NoReturn:
        start, end = (
            len(self._source.encode()[:at].decode()) for at in (node.col_offset, node.end_col_offset)
        )
        self._fail_at(start, end, message)

    def _fail_at(self, start: int, end: int, message: str) -> NoReturn:
        start, end = self._origin[max(start, 0)], self._origin[max(start, end, 0)]
        before, rest = self.text[max(start - 60, 0) : start], self.text[start : start + 60]
        mark = " " * cell_len(before) + "^" * max(cell_len(rest[: end - start]), 1)
        raise FormulaError(f"{message}\n    {before}{rest}\n    {mark}") from None

    def evaluate(self, values: dict[str, Any], node: ast.expr | None = None, depth: int = 0) -> Any:
        node = node or self.tree
        if depth > DEEPEST:
            self.fail(node, f"a formula may nest {DEEPEST} operations; split it into several, with ;")
        apply, parts = self._meaning(node, values)
        args = [self.evaluate(values, part, depth + 1) for part in parts]
        try:
            return apply(*args)
        except TracingError:
            self.fail(node, "an index, an axis or a class must be a whole number")
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            if isinstance(error, ValueError) and isinstance(node, ast.BinOp | ast.Compare):
                self.fail(node, f"the shapes {np.shape(args[0])} and {np.shape(args[1])} do not fit")
            self.fail(node, str(error).partition("\n")[0])

    def _meaning(
        self, node: ast.expr, values: dict[str, Any]
    ) -> tuple[Callable[..., Any], Sequence[ast.expr]]:
        match node:
            case ast.Constant(value) if type(value) in (int, float):
                number: Any = value
                return lambda: number if abs(number) < 2**31 else float(number), []
            case ast.Name(name) if name in values or name in CONSTANTS:
                return lambda: values.get(name, CONSTANTS.get(name)), []
            case ast.Name(name):
                hint = (
                    f"write {name}(...)"
                    if name in FUNCTIONS
                    else f"give it after the formula, as in {name}=1"
                )
                self.fail(node, f"{name} has no value; {_nearest(name, values)}{hint}")
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                return lambda a, b: _OPERATORS[type(op)](_real(a), _real(b)), [left, right]
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                return _OPERATORS[type(sign)], [operand]
            case ast.List(items) | ast.Tuple(items) if items:
                return lambda *parts: np.stack(parts), items
            case ast.Subscript(array, index):
                return lambda x, *at: x[tuple(map(_index, at))], [
                    array,
                    *(index.elts if isinstance(index, ast.Tuple) else [index]),
                ]
            case ast.Attribute(array, "T"):
                return np.transpose, [array]
            case ast.Call(
                ast.Name(name) | ast.Attribute(ast.Name("np" | "lg" | "math"), name) as head, args, []
            ):
                return self._function(head, name, len(args), values), args
            case ast.Call(ast.Constant() | ast.BinOp() as head):
                self.fail(head, "an operator is missing after this; a product needs *, as in 2*(x + y)")
        self.fail(
            node, "a formula may hold only numbers, names, + - * / ^ @, comparisons, indices and functions"
        )

    def _function(self, head: ast.expr, name: str, count: int, values: dict[str, Any]) -> Callable[..., Any]:
        if name not in FUNCTIONS:
            hint = "a product needs *" if name in values else f"there are {', '.join(sorted(FUNCTIONS))}"
            self.fail(head, f"there is no function {name}; {_nearest(name, FUNCTIONS).strip() or hint}")
        if count not in FUNCTIONS[name]:
            self.fail(head, f"{name} takes {' or '.join(map(str, FUNCTIONS[name]))} argument(s), not {count}")
        return FUNCTIONS[name][count]

    @property
    def names(self) -> list[str]:
        calls = {
            id(x) for node in ast.walk(self.tree) if isinstance(node, ast.Call) for x in ast.walk(node.func)
        }
        return [
            node.id for node in ast.walk(self.tree) if isinstance(node, ast.Name) and id(node) not in calls
        ]


def _nearest(name: str, known: Any) -> str:
    near = [x for x in known if x.lower() == name.lower()] or difflib.get_close_matches(name, list(known), 1)
    return f"did you mean {near[0]}? " if near else ""


def parse(formula: str, assignments: Sequence[str]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function that ``formula`` describes, and its arguments from ``assignments`` such as ``x=3``."""
    if (length := len(formula) + sum(map(len, assignments))) > LONGEST:
        raise FormulaError(
            f"a formula and its values may have {LONGEST:,} characters, but these have {length:,}"
        )
    given: dict[str, Any] = {}
    for text in _rejoined(assignments):
        statement = _Statement(text)
        if statement.name is None:
            statement.fail(statement.tree, "a value is given as name=number, such as x=3 or x=[1,2]")
        if statement.name in given:
            raise FormulaError(f"{statement.name} is given twice")
        given[statement.name] = _constant(statement)
    statements = [_Statement(text.rstrip()) for text in _STATEMENT.findall(re.sub("#.*", "", formula))]
    if not statements:
        raise FormulaError('the formula is empty; try "p = x + y; f = p * z" x=3 y=-1 z=3')
    used: set[str] = set()
    for statement in statements[:]:
        used.update(statement.names)
        if statement.name in given and statement.name not in used:
            raise FormulaError(f"{statement.name} is given a value, but the formula also defines it")
        if (
            statement.name
            and statement.name not in used
            and not statement.names
            and statement is not statements[-1]
        ):
            given[statement.name] = _constant(statement)  # x = 3 in the formula is one more input
            statements.remove(statement)

    def function(arguments: dict[str, Any], names: Names) -> Any:
        values = dict(arguments)
        for number, statement in enumerate(statements, 1):
            names.stand_in(("the formula", number), {name: values.get(name) for name in statement.names})
            result = statement.evaluate(values)
            if statement.name:
                values[statement.name] = result
                names.assign(statement.name, result)
        if np.size(result) != 1:
            statement.fail(
                statement.tree, f"the result must be one number, not {np.size(result)}; put sum(...) round it"
            )
        return result

    return function, given


def _rejoined(assignments: Sequence[str]) -> list[str]:
    """A shell cuts x = 3 and x=[1, 2] at their spaces; put them together again."""
    parts = re.split(r"[\s,;]+(?=[^\W\d]\w*\s*=)", " ".join(assignments).strip(" ,;"))
    return [unicodedata.normalize("NFC", part) for part in parts if part]


def _constant(statement: _Statement) -> Any:
    if isinstance(statement.tree, ast.Tuple) and not statement.text.rstrip().endswith(")"):
        statement.fail(
            statement.tree, "write a decimal with a point, as in 1.5, and an array in brackets, as in [1,5]"
        )
    with np.errstate(all="ignore"):
        value = statement.evaluate({"inf": np.inf, "nan": np.nan})
    return value.item() if isinstance(value, np.generic) else value

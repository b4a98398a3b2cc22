"""Parsing the formulas of the ``loopgrad explain`` command into a function that ``Work`` can run.

Python's parser builds the syntax tree, but the text is never run as Python. A small interpreter evaluates the
tree, and knows only the operators and functions that are listed here.
"""

import ast
import difflib
import operator
import re
import unicodedata
import warnings
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
from rich.cells import cell_len

from loopgrad import functions
from loopgrad.graph import ops
from loopgrad.graph.source import TracingError
from loopgrad.graph.types import Array
from loopgrad.show.names import Names
from loopgrad.show.running import Arguments, Function

LONGEST = 20_000  # characters
DEEPEST = 200  # levels of nesting in one statement
CONTEXT = 60  # characters that an error message quotes on each side of a mistake
LARGEST_INTEGER = 2**31  # a literal of this size or more is read as a float

Numeric: TypeAlias = Array | np.generic | float
"""A value in a formula: a number or an array, which may be traced."""
Operation: TypeAlias = Callable[..., Numeric]


def _function_table() -> dict[str, dict[int, Operation]]:
    """The functions that a formula may call, by name and then by their number of arguments."""
    table: dict[str, dict[int, Operation]] = {}
    table["ln"] = {1: np.log}
    table["sum"] = {1: np.sum, 2: np.sum}
    table["mean"] = {1: np.mean, 2: np.mean}
    table["norm"] = {1: np.linalg.norm}
    table["max"] = {1: np.max, 2: np.maximum}
    table["min"] = {1: np.min, 2: np.minimum}
    table["where"] = {3: np.where}
    table["cross_entropy"] = {2: functions.cross_entropy}
    for ufunc, op in ops.UFUNCS.items():
        if op.save_for_backward:  # which is true of the smooth ones, such as exp and tanh
            table[op.name] = {ufunc.nin: ufunc}
    for name in ("square", "abs", "sign", "floor"):
        table[name] = {1: getattr(np, name)}
    for name in ("maximum", "minimum", "dot", "outer"):
        table[name] = {2: getattr(np, name)}
    for name in ("sigmoid", "relu", "softplus", "softmax", "log_softmax", "logsumexp"):
        table[name] = {1: getattr(functions, name)}
    return table


FUNCTIONS = _function_table()
CONSTANTS = {"pi": np.pi, "e": np.e}
_OPERATORS: dict[type, Operation] = {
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
# Characters that people type or paste, and how Python spells them.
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


def _as_float(x: Numeric) -> Numeric:
    """``x`` as a float, so that arithmetic on integers cannot wrap round."""
    return x if getattr(x, "dtype", np.dtype(int)).kind == "f" else np.float64(x)


def _take(array: Array, *positions: Any) -> Numeric:
    """``array[positions]``, where a whole float such as the result of ``1 + 1`` counts as an integer."""
    return array[tuple(int(x) if isinstance(x, float) and x.is_integer() else x for x in positions)]


class _Statement:
    """One parsed statement, ``name = expression`` or a bare expression.

    Its mistakes raise ``FormulaError``.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        spelled = [_SPELLINGS.get(c, c) for c in text]
        self._source = "".join(spelled)
        # For each position in the Python source, the position in the typed text that it came from.
        self._origin = [i for i, part in enumerate(spelled) for _ in part] + [len(text)]
        self.name: str | None = None
        statement = self._parse()
        if isinstance(statement, ast.Assign):
            if len(statement.targets) > 1 or not isinstance(statement.targets[0], ast.Name):
                self.fail(
                    statement.targets[-1], "only one name may stand before =; separate statements with ;"
                )
            self.name = statement.targets[0].id
        elif not isinstance(statement, ast.Expr):
            self._fail_at(0, len(self._source), "write name = formula")
        self.tree: ast.expr = statement.value

    def _parse(self) -> ast.stmt | None:
        """The statement's syntax tree, or None if the text holds no statement."""
        try:
            with warnings.catch_warnings(action="ignore"):
                body = ast.parse(self._source).body
            if not body:
                return None
            (statement,) = body
            return statement
        except SyntaxError as error:
            end = len(self._source)
            self._fail_at(min(error.offset - 1, end) if error.offset else end, 0, self._describe(error))
        except (RecursionError, MemoryError, ValueError):
            self._fail_at(0, 0, "this formula is nested too deeply, or is not text")

    def _describe(self, error: SyntaxError) -> str:
        """Reword Python's syntax error for someone who typed mathematics."""
        at = (error.offset or 0) - 1
        if "never closed" in error.msg or "unmatched" in error.msg or "does not match" in error.msg:
            return error.msg
        are_side_by_side = re.match(r"[\w)]\s+[\w(]", self._source[: at + 1][-3:])  # as in "x y"
        if "literal" in error.msg or "comma" in error.msg or are_side_by_side:
            return "an operator is missing here; a product needs *, as in 2*x"
        if at < 0 or at >= len(self._source.rstrip()):
            return "the formula ends too early"
        return "only one name may stand before =" if "assign" in error.msg else "this was not expected here"

    def fail(self, node: ast.expr, message: str) -> NoReturn:
        """Raise a ``FormulaError`` that points at ``node``."""
        encoded = self._source.encode()  # the tree's offsets count bytes of UTF-8
        start, end = (len(encoded[:at].decode()) for at in (node.col_offset, node.end_col_offset))
        self._fail_at(start, end, message)

    def _fail_at(self, start: int, end: int, message: str) -> NoReturn:
        """Raise a ``FormulaError`` that quotes the typed text, with carets under ``_source[start:end]``."""
        start, end = self._origin[max(start, 0)], self._origin[max(start, end, 0)]
        before, rest = self.text[max(start - CONTEXT, 0) : start], self.text[start : start + CONTEXT]
        mark = " " * cell_len(before) + "^" * max(cell_len(rest[: end - start]), 1)
        raise FormulaError(f"{message}\n    {before}{rest}\n    {mark}") from None

    def evaluate(
        self, values: Mapping[str, Numeric], node: ast.expr | None = None, depth: int = 0
    ) -> Numeric:
        """The value of the expression, or of its part ``node``, given the ``values`` of the variables."""
        node = node or self.tree
        if depth > DEEPEST:
            self.fail(node, f"a formula may nest {DEEPEST} operations; split it into several, with ;")
        operation, operands = self._operation(node, values)
        args = [self.evaluate(values, operand, depth + 1) for operand in operands]
        try:
            return operation(*args)
        except TracingError:
            self.fail(node, "an index, an axis or a class must be a whole number")
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            if isinstance(error, ValueError) and isinstance(node, ast.BinOp | ast.Compare):
                self.fail(node, f"the shapes {np.shape(args[0])} and {np.shape(args[1])} do not fit")
            self.fail(node, str(error).partition("\n")[0])

    def _operation(
        self, node: ast.expr, values: Mapping[str, Numeric]
    ) -> tuple[Operation, Sequence[ast.expr]]:
        """The function that evaluates ``node``, and the nodes of its arguments. Other syntax is refused."""
        match node:
            case ast.Constant(int(number) | float(number)) if not isinstance(number, bool):
                return (lambda: number if abs(number) < LARGEST_INTEGER else float(number)), []
            case ast.Name(name) if name in values:
                return (lambda: values[name]), []
            case ast.Name(name) if name in CONSTANTS:
                return (lambda: CONSTANTS[name]), []
            case ast.Name(name):
                hint = (
                    f"write {name}(...)"
                    if name in FUNCTIONS
                    else f"give it after the formula, as in {name}=1"
                )
                self.fail(node, f"{name} has no value; {_suggestion(name, values)}{hint}")
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                return (lambda a, b: _OPERATORS[type(op)](_as_float(a), _as_float(b))), [left, right]
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                return _OPERATORS[type(sign)], [operand]
            case ast.List(items) | ast.Tuple(items) if items:
                return (lambda *parts: np.stack(parts)), items
            case ast.Subscript(array, ast.Tuple(positions)):
                return _take, [array, *positions]
            case ast.Subscript(array, position):
                return _take, [array, position]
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

    def _function(self, head: ast.expr, name: str, count: int, variables: Container[str]) -> Operation:
        """Look up the function ``name`` of ``count`` arguments. An error points at ``head``."""
        if name not in FUNCTIONS:
            hint = "a product needs *" if name in variables else f"there are {', '.join(sorted(FUNCTIONS))}"
            self.fail(head, f"there is no function {name}; {_suggestion(name, FUNCTIONS).strip() or hint}")
        if count not in FUNCTIONS[name]:
            self.fail(head, f"{name} takes {' or '.join(map(str, FUNCTIONS[name]))} argument(s), not {count}")
        return FUNCTIONS[name][count]

    @property
    def variables(self) -> list[str]:
        """The names that the expression reads, not counting those of the functions that it calls.

        ``parse`` uses them to name the statement's plain operands in the circuit. Also, an assignment that
        reads none, such as ``x = 3``, becomes an input to differentiate, unless it is the last statement.
        """
        nodes = list(ast.walk(self.tree))
        called = {part for node in nodes if isinstance(node, ast.Call) for part in ast.walk(node.func)}
        return [node.id for node in nodes if isinstance(node, ast.Name) and node not in called]


def _suggestion(name: str, known: Collection[str]) -> str:
    """A question that suggests the closest of the ``known`` names; empty if none is close."""
    near = [x for x in known if x.lower() == name.lower()] or difflib.get_close_matches(name, list(known), 1)
    return f"did you mean {near[0]}? " if near else ""


def parse(formula: str, assignments: Sequence[str]) -> tuple[Function, Arguments]:
    """The function that ``formula`` describes, and its arguments from ``assignments`` such as ``x=3``."""
    if (length := len(formula) + sum(map(len, assignments))) > LONGEST:
        raise FormulaError(
            f"a formula and its values may have {LONGEST:,} characters, but these have {length:,}"
        )
    given = _parse_assignments(assignments)
    without_comments = re.sub("#.*", "", formula)
    statements = [_Statement(text.rstrip()) for text in _STATEMENT.findall(without_comments)]
    if not statements:
        raise FormulaError('the formula is empty; try "p = x + y; f = p * z" x=3 y=-1 z=3')
    statements = _move_constants_to_inputs(statements, given)

    def function(arguments: Arguments, names: Names) -> Numeric:
        values = dict(arguments)
        for number, statement in enumerate(statements, 1):
            names.stand_in(("the formula", number), {name: values.get(name) for name in statement.variables})
            result = statement.evaluate(values)
            if statement.name:
                values[statement.name] = result
                names.assign(statement.name, result)
        if np.size(result) != 1:
            message = f"the result must be one number, not {np.size(result)}; put sum(...) round it"
            statement.fail(statement.tree, message)
        return result

    return function, given


def _parse_assignments(assignments: Sequence[str]) -> Arguments:
    """The values that follow the formula on the command line, by name."""
    given: Arguments = {}
    for text in _split_assignments(assignments):
        statement = _Statement(text)
        if statement.name is None:
            statement.fail(statement.tree, "a value is given as name=number, such as x=3 or x=[1,2]")
        if statement.name in given:
            raise FormulaError(f"{statement.name} is given twice")
        given[statement.name] = _constant_value(statement)
    return given


def _move_constants_to_inputs(statements: list[_Statement], given: Arguments) -> list[_Statement]:
    """Add statements such as ``x = 3`` to ``given``, to be differentiated, and return the others."""
    remaining = []
    read_so_far: set[str] = set()
    for statement in statements:
        read_so_far.update(statement.variables)
        name = statement.name
        if name and name not in read_so_far:
            if name in given:
                raise FormulaError(f"{name} is given a value, but the formula also defines it")
            if not statement.variables and statement is not statements[-1]:
                given[name] = _constant_value(statement)
                continue
        remaining.append(statement)
    return remaining


def _split_assignments(assignments: Sequence[str]) -> list[str]:
    """One string for each assignment.

    A shell cuts ``x = 3`` and ``x=[1, 2]`` at spaces, so words are rejoined.
    """
    parts = re.split(r"[\s,;]+(?=[^\W\d]\w*\s*=)", " ".join(assignments).strip(" ,;"))
    return [unicodedata.normalize("NFC", part) for part in parts if part]


def _constant_value(statement: _Statement) -> Numeric:
    """The value of a statement that reads no variables."""
    if isinstance(statement.tree, ast.Tuple) and not statement.text.rstrip().endswith(")"):
        statement.fail(
            statement.tree, "write a decimal with a point, as in 1.5, and an array in brackets, as in [1,5]"
        )
    with np.errstate(all="ignore"):
        value = statement.evaluate({"inf": np.inf, "nan": np.nan})
    return value.item() if isinstance(value, np.generic) else value

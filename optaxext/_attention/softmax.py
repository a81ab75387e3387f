"""Proves that a formula is a softmax, however the model spells it.

A softmax can subtract the maximum or not, divide or multiply by a reciprocal, go through `logsumexp`, and normalise
before or after the second product. All of these are sums in the exponent. So each value is written as a sum of symbols,
or as the exponential of one, and a softmax is whatever comes to exp(scores - log of their total).
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from optaxext._attention import formulas
from optaxext._attention.formulas import Formula

UNGATED = formulas.argument(np.float32)


class Softmax(NamedTuple):
    """The weights of the values are gate(softmax(scores)).

    Attributes:
        scores: A formula of the product.
        sink: A further score in each row, which takes a share of the weight and has no value.
        gate: A formula of the softmax that is linear in it, such as dropout.
        adds_logs: Whether the model adds the log of the total to the maximum. A mask's huge fill absorbs it.
    """

    scores: Formula
    sink: Formula | None
    gate: Formula
    adds_logs: bool


class _LogTotal(NamedTuple):
    """The symbol for the log of the sum of a row's exponentials."""

    sink: Formula | None = None
    along_keys: bool = False


_Terms = Mapping[Formula | _LogTotal, int]  # how often each symbol is added


@dataclasses.dataclass(frozen=True)
class _Form:
    """The sum of `terms`, or gate(exp(that sum)), perhaps multiplied into the values already."""

    terms: _Terms
    is_exponential: bool = False
    gate: Formula = UNGATED
    is_mixed: bool = False

    @property
    def is_plain_exponential(self) -> bool:
        return self.is_exponential and self.gate is UNGATED and not self.is_mixed


def find_softmax(result: Formula) -> Softmax | None:
    """The softmax of which `result` is the weighted sum of the values, or None if it is not proved to be one."""
    totals = [part for part in result.parts() if part.name == formulas.ROW_SUM]
    if len(totals) != 1 or (exponential := _summed(totals[0])).name != "exp":
        return None
    scores = _without_shifts(exponential.operands[0])
    prover = _Prover(scores)
    if (form := prover.form(result)) is None or not form.is_mixed:
        return None
    rest = _added(form.terms, {scores: 1}, -1)
    if len(rest) != 1 or not isinstance(total := next(iter(rest)), _LogTotal) or rest[total] != -1:
        return None
    sink = total.sink
    if scores.name == formulas.WITH_SINK and sink is None:
        scores, sink = scores.operands
    if any(part.name in (formulas.ROW_MAX, formulas.WITH_SINK, formulas.MIX) for part in scores.parts()):
        return None
    return Softmax(scores, sink, form.gate, prover.adds_logs)


def _summed(total: Formula) -> Formula:
    """What `total` sums, without a mask that only hides scores of -inf, as that of `jax.nn.softmax(where=)` does."""
    term = total.operands[0].uncast()
    if term.name != "select_n" or len(term.operands) != 3 or (inner := term.operands[2].uncast()).name != "exp":
        return term
    scores = _without_shifts(inner.operands[0])
    is_same_mask = scores.name == "select_n" and scores.operands[0] is term.operands[0]
    return inner if is_same_mask and scores.operands[1].equals(-np.inf) and term.operands[1].equals(0) else term


def _without_shifts(exponent: Formula) -> Formula:
    exponent = exponent.uncast()
    if exponent.name in ("add", "sub") and _is_shift(exponent.operands[1]):
        return _without_shifts(exponent.operands[0])
    if exponent.name == "add" and _is_shift(exponent.operands[0]):
        return _without_shifts(exponent.operands[1])
    return exponent


@functools.cache
def _is_shift(part: Formula) -> bool:
    """Whether this is one number a row, which depends on the scores only through their maximum."""
    if part.name == formulas.ROW_MAX:
        return True
    is_of_rows = part.is_score and not part.along_keys
    return is_of_rows and all(_is_shift(operand) for operand in part.operands if operand.is_score)


def _added(first: _Terms, second: _Terms, sign: int) -> _Terms:
    counts = {symbol: first.get(symbol, 0) + sign * second.get(symbol, 0) for symbol in [*first, *second]}
    return {symbol: count for symbol, count in counts.items() if count}


class _Prover:
    def __init__(self, scores: Formula) -> None:
        self.adds_logs = False
        self.form = functools.cache(self._form)
        self._scores = scores

    def _form(self, part: Formula) -> _Form | None:
        """None for anything that a softmax does not do."""
        part = part.uncast()
        if part is self._scores or not part.is_score:
            return _Form({part: 1})
        if (form := self._by_rule(part)) is not None:
            return form
        return _Form({part: 1}) if _is_shift(part) else None

    def _by_rule(self, part: Formula) -> _Form | None:
        read = [_summed(part)] if part.name == formulas.ROW_SUM else part.operands
        operands = [form for form in map(self.form, read) if form is not None]
        if len(operands) != len(part.operands) or not operands:
            return None
        first = operands[0]
        if not any(operand.is_exponential for operand in operands):
            return self._in_exponent(part, operands)
        if part.name in ("mul", "div", "select_n") and sum(operand.is_score for operand in part.operands) == 1:
            return self._gated(part)
        if part.name in ("mul", "div"):
            return _multiplied(first, operands[1], 1 if part.name == "mul" else -1)
        if part.name == "add":
            return self._with_sink(*part.operands) or self._with_sink(*reversed(part.operands))
        if part.name == formulas.MIX:
            return dataclasses.replace(first, is_mixed=True) if self._rest_of_row(first) is not None else None
        if not first.is_plain_exponential:
            return None
        if part.name == formulas.ROW_SUM and (rest := self._rest_of_row(first)) is not None:
            return _Form(_added(rest, {_LogTotal(): 1}, 1), True)
        if part.name == "integer_pow":
            return _Form(_added({}, first.terms, dict(part.detail[1])["y"]), True)
        return {"log": _Form(first.terms), "abs": first}.get(part.name)

    def _in_exponent(self, part: Formula, operands: list[_Form]) -> _Form | None:
        if part.name == "exp":
            return _Form(operands[0].terms, True)
        if part.name == "neg":
            return _Form(_added({}, operands[0].terms, -1))
        if part.name not in ("add", "sub"):
            return None
        terms = _added(operands[0].terms, operands[1].terms, 1 if part.name == "add" else -1)
        self.adds_logs |= len(terms) == 1 and isinstance(next(iter(terms)), _LogTotal)
        return _Form(terms)

    def _rest_of_row(self, form: _Form) -> _Terms | None:
        """The terms besides the scores, if a sum over the keys leaves them as they are."""
        rest = _added(form.terms, {self._scores: 1}, -1)
        return None if any(symbol.along_keys for symbol in rest) else rest

    def _gated(self, part: Formula) -> _Form | None:
        """An exponential that is scaled, or replaced by zero, whatever the scores are."""
        (weight,) = (operand for operand in part.operands if operand.is_score)
        if (form := self.form(weight)) is None:
            return None
        if part.name == "div" and weight is part.operands[1]:
            return _multiplied(_Form({}, True), form, -1) if part.operands[0].equals(1) else None
        if part.name == "select_n" and not all(case is weight or case.equals(0) for case in part.operands[1:]):
            return None
        return dataclasses.replace(form, gate=part.with_operand(weight, form.gate))

    def _with_sink(self, total: Formula, other: Formula) -> _Form | None:
        """total + exp(sink), both with the same shift. A plain 1 is a sink of zero."""
        first, second = self.form(total), self.form(other)
        if other.equals(1):
            second = _Form({}, True)
        elif not other.is_score and other.uncast().name == "exp":
            second = _Form({other.uncast().operands[0]: 1}, True)
        if first is None or second is None or not (first.is_plain_exponential and second.is_plain_exponential):
            return None
        shift = _added(first.terms, {_LogTotal(): 1}, -1)
        sinks = _added(second.terms, shift, -1) or {formulas.constant(0, np.float32): 1}
        (sink, count), *others = sinks.items()
        if others or count != 1 or not isinstance(sink, Formula) or sink.is_score or sink.along_keys:
            return None
        return _Form(_added(shift, {_LogTotal(sink): 1}, 1), True)


def _multiplied(first: _Form, second: _Form, sign: int) -> _Form | None:
    if sign == 1 and first.is_plain_exponential:
        first, second = second, first
    if not (first.is_exponential and second.is_plain_exponential):
        return None
    if first.is_mixed and any(symbol.along_keys for symbol in second.terms):
        return None
    return dataclasses.replace(first, terms=_added(first.terms, second.terms, sign))

"""Has the backward pass repeat elementwise arithmetic, where the forward pass would store each step of it.

Differentiation stores five arrays for a GELU, which all follow from its input. To compute them again takes about as
long as to write and read them, so this needs no plan. It is the first thing that PyTorch's partitioner recomputes, too.

Only smooth ops are repeated, and only for ops that read a cotangent, so nothing is decided twice. The layers of a scan
are left to remat.
"""

from collections.abc import Collection

from optaxext._program.graph import Graph, Op, Value
from optaxext._rewrite.xla.waiting import wait_op

_ARITHMETIC = {"add", "add_any", "div", "integer_pow", "mul", "neg", "one_minus_square", "square", "sub"}
_SMOOTH = _ARITHMETIC | {"erf", "erfc", "exp", "logistic", "tanh"}
_LEAST_BYTES = 2**18  # for less, the longer compile does not pay
_MOST_OPS = 12  # in a row, or a residual stream would be computed again from its start


def recompute_elementwise(model: Graph, cotangent: Value) -> Graph:
    """Rewrites a forward and backward pass without calls. `cotangent` is the loss's."""
    backward = model.descendants([cotangent])
    residuals = {value for op in model.ops if not backward.isdisjoint(op.inputs) for value in op.inputs} - backward
    repeatable = _find_repeatable(model, residuals, backward)
    ops: list[Op] = []
    copies: dict[Value, Value] = {}

    def copy_of(value: Value, first: list[Value]) -> Value:
        """Repeats the ops that make `value`, on stored arrays that wait for `first`. XLA would else merge them."""
        if value not in copies:
            copies[value] = value.fresh()
            if value in repeatable:
                op = model.producers[value]
                operands = [copy_of(each, first) if each.size == value.size else each for each in op.inputs]
                ops.append(op.on(operands, [copies[value]]))
            else:
                ops.append(wait_op([value], first, [copies[value]]))
        return copies[value]

    for op in model.ops:
        cotangents = [value for value in op.inputs if value in backward]
        if cotangents and (op.name in _SMOOTH or op.name == "dot_general"):
            op = op.with_replaced({value: copy_of(value, cotangents) for value in op.inputs if value in repeatable})
        ops.append(op)
    return model.rebuilt(ops) if copies else model


def _find_repeatable(model: Graph, residuals: Collection[Value], backward: Collection[Value]) -> Collection[Value]:
    """Finds the forward pass's large values that smooth ops make of residuals and of smaller arrays."""
    depths: dict[Value, int] = {}
    from_data = model.descendants(op.outputs[0] for op in model.ops if op.name == "dot_general")
    for op in model.ops:
        if op.name not in _SMOOTH:
            continue
        (result,) = op.outputs
        if result in backward or result not in from_data or result.nbytes < _LEAST_BYTES:
            continue
        large = [value for value in op.inputs if value.size == result.size]
        depth = 1 + max((depths.get(value, 0) for value in large), default=_MOST_OPS)
        if depth <= _MOST_OPS and all(value in depths or value in residuals for value in large):
            depths[result] = depth
    return depths

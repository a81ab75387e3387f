"""A graph as text, one op a line, with the programs of calls and loops indented below their ops."""

from collections.abc import Iterable, Iterator

from optaxext._program import calls
from optaxext._program.graph import Graph, Value


def graph_text(graph: Graph) -> str:
    return "\n".join(_lines(graph, {}, ""))


def _lines(graph: Graph, names: dict[Value, str], indent: str) -> Iterator[str]:
    def declared(values: Iterable[Value]) -> str:
        return ", ".join(f"{names.setdefault(value, f'v{len(names)}')}: {value.aval.str_short()}" for value in values)

    def read(values: Iterable[Value]) -> str:
        return ", ".join(names.get(value) or _constant_text(value) for value in values)

    yield f"{indent}inputs {declared(graph.inputs)}"
    for op in graph.ops:
        yield f"{indent}{declared(op.outputs)} = {op.name}({read(op.inputs)})"
        for program in calls.programs(op):
            yield from _lines(program, names, indent + "    ")
    yield f"{indent}return {read(graph.results)}"


def _constant_text(value: Value) -> str:
    return f"constant {value.aval.str_short()}" if value.shape else str(value.constant)

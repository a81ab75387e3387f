"""What `describe` returns, and the tables in which it is shown."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from optaxext._inspect.folding import fold_paths
from optaxext._inspect.table import Table, printable, show_bytes, text_as_html

_NUMERIC = frozenset({"leaves", "parameters", "size", "state", "size/device", "state/device", "buckets"})


@dataclasses.dataclass(frozen=True)
class LeafReport:
    """One parameter. `factoring` is "full", "768 x 3072" or "12 of 768 x 3072", and None outside Adafactor.

    Those of its `Axes.parts` are joined by " + ".
    """

    path: str
    shape: tuple[int, ...]
    dtype: str
    group: str | None  # None for a leaf that a partition leaves alone, such as an integer one
    frozen: bool  # by its group, or because it holds no floats
    factored: bool
    factoring: str | None
    bucket: str | None
    param_bytes: int
    state_bytes: int
    param_bytes_per_device: int
    state_bytes_per_device: int
    kernel: str | None = None  # under backend="pallas", the one that serves it on the default device
    fallback: str | None = None  # or else why XLA does
    matrix: bool | None = None  # under `normuon` or `sinkgd`, whether it gets the matrix rule
    decays: bool = False

    @property
    def param_count(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Totals:
    """Sums over the leaves of a group or of a fusion bucket."""

    paths: tuple[str, ...] = dataclasses.field(repr=False)
    leaf_count: int
    param_count: int
    param_bytes: int
    state_bytes: int
    param_bytes_per_device: int
    state_bytes_per_device: int

    @classmethod
    def of(cls, leaves: Sequence[LeafReport]) -> "Totals":
        sums = {field.name: sum(getattr(leaf, field.name) for leaf in leaves) for field in dataclasses.fields(cls)[2:]}
        return cls(tuple(leaf.path for leaf in leaves), len(leaves), **sums)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """An optimizer's memory and its treatment of each parameter. It prints as tables, and renders in a notebook.

    ```python
    import jax.numpy as jnp, optax, optaxext as ox

    report = ox.describe(optax.adamw(1e-3), {"bias": jnp.zeros(3)})
    assert report.state_bytes == report.adamw_state_bytes and report.groups["default"].param_count == 3
    ```

    Attributes:
        leaves: By path, each parameter's `shape`, `dtype`, `group`, `frozen`, `factored`, `factoring`, `matrix`,
            `bucket`, `decays`, `kernel` and `fallback`, and the sums: `param_count`, `param_bytes`, `state_bytes`,
            `param_bytes_per_device` and `state_bytes_per_device`.
        state_bytes: Of the whole state, counters included.
        state_bytes_per_device: What one device holds of that.
        adamw_state_bytes: Of `optax.adamw` on the same parameters.
        buffer_bytes: The part of `state_bytes` that `accumulate` holds, and that AdamW is counted without.
        host_bytes: The part of `state_bytes` that `offload` keeps in host memory.
        warnings: A sentence for each likely mistake, with its remedy.
    """

    leaves: Mapping[str, LeafReport]
    state_bytes: int
    state_bytes_per_device: int
    adamw_state_bytes: int
    buffer_bytes: int
    host_bytes: int = 0
    warnings: tuple[str, ...] = ()

    @property
    def param_count(self) -> int:
        """The number of entries in all parameters."""
        return self._total.param_count

    @property
    def param_bytes(self) -> int:
        """The bytes of all parameters."""
        return self._total.param_bytes

    @property
    def param_bytes_per_device(self) -> int:
        """What one device holds of `param_bytes`."""
        return self._total.param_bytes_per_device

    @property
    def shared_state_bytes(self) -> int:
        """The state that belongs to no one parameter, such as counters."""
        return self.state_bytes - self._total.state_bytes

    @property
    def savings_percent(self) -> float:
        """How much smaller parameters, gradients and state together are than with AdamW. Negative if larger."""
        return 100 * (self.adamw_state_bytes - self.state_bytes) / (2 * self.param_bytes + self.adamw_state_bytes)

    @functools.cached_property
    def groups(self) -> Mapping[str, Totals]:
        """The `paths`, `leaf_count` and sums of each group with a leaf. Outside a partition the group is "default"."""
        return self._totals_by(lambda leaf: leaf.group)

    @functools.cached_property
    def buckets(self) -> Mapping[str, Totals]:
        """The sums of each bucket of `fuse`, which is named by its first path and the number of others."""
        return self._totals_by(lambda leaf: leaf.bucket)

    @property
    def fallbacks(self) -> tuple[str, ...]:
        """One sentence for each reason why `backend="pallas"` leaves some parameters to XLA on the default device."""
        return tuple(
            f'backend="pallas" falls back to XLA for {own.leaf_count:,} of {len(self.leaves):,} leaves, '
            f"because {reason}."
            for reason, own in self._totals_by(lambda leaf: leaf.fallback).items()
        )

    def __repr__(self) -> str:
        return "\n\n".join([*(table.as_text() for table in _tables(self)), "\n".join(_summary(self))])

    def _repr_html_(self) -> str:
        summary = "<br>".join(map(text_as_html, _summary(self)))
        return "\n".join(["<div>", *(table.as_html() for table in _tables(self)), f"<p>{summary}</p>", "</div>"])

    @functools.cached_property
    def _total(self) -> Totals:
        return Totals.of(list(self.leaves.values()))

    def _totals_by(self, name_of: Callable[[LeafReport], str | None]) -> dict[str, Totals]:
        members = collections.defaultdict(list)
        for leaf in self.leaves.values():
            members[name_of(leaf)].append(leaf)
        return {name: Totals.of(leaves) for name, leaves in members.items() if name is not None}


def _tables(report: Report) -> list[Table]:
    columns = [_leaf_columns(report)] if report.leaves else []
    if _has_groups(report):
        columns.append({"group": list(report.groups), **_sums(report, report.groups.values())})
    if report.buckets:
        columns.append(_bucket_columns(report))
    return [Table(own, _NUMERIC) for own in columns]


def _leaf_columns(report: Report) -> dict[str, list[str]]:
    kinds = {path: dataclasses.replace(leaf, path="", bucket=None) for path, leaf in report.leaves.items()}
    rows = {name: [report.leaves[path] for path in paths] for name, paths in fold_paths(kinds).items()}
    samples = [leaves[0] for leaves in rows.values()]
    columns = {
        "path": [name or "(root)" for name in rows],
        "shape": [f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]" for leaf in samples],
    }
    if _has_groups(report):
        columns["group"] = [leaf.group or "-" for leaf in samples]
    if any(leaf.factoring or leaf.frozen for leaf in samples):
        columns["factoring"] = ["frozen" if leaf.frozen else leaf.factoring or "-" for leaf in samples]
    if any(leaf.matrix is not None for leaf in samples):
        columns["rule"] = [{True: "matrix", False: "moments", None: "-"}[leaf.matrix] for leaf in samples]
    if any(leaf.decays for leaf in samples):
        columns["decays"] = ["yes" if leaf.decays else "no" for leaf in samples]
    if any(leaf.kernel or leaf.fallback for leaf in samples):
        columns["kernel"] = ["XLA" if leaf.fallback else leaf.kernel or "-" for leaf in samples]
    return columns | _sums(report, map(Totals.of, rows.values()))


def _bucket_columns(report: Report) -> dict[str, list[str]]:
    """Makes the table of buckets, in which those that hold as much of the same kind of leaf share a row."""

    def kind_of(bucket: Totals) -> Any:
        first = report.leaves[bucket.paths[0]]
        return first.shape, first.dtype, first.group, dataclasses.replace(bucket, paths=())

    alike = collections.defaultdict(list)
    for name, bucket in report.buckets.items():
        alike[kind_of(bucket)].append(name)
    rows = list(alike.values())
    members = []
    for names in rows:
        paths = itertools.chain.from_iterable(report.buckets[name].paths for name in names)
        members.append([report.leaves[path] for path in paths])
    columns = {
        "bucket": [f"{names[0]}, ..." if len(names) > 1 else names[0] for names in rows],
        "buckets": [f"{len(names):,}" for names in rows],
    }
    return columns | _sums(report, map(Totals.of, members))


def _sums(report: Report, totals: Iterable[Totals]) -> dict[str, list[str]]:
    rows = list(totals)
    columns = {
        "leaves": [f"{row.leaf_count:,}" for row in rows],
        "parameters": [f"{row.param_count:,}" for row in rows],
        "size": [show_bytes(row.param_bytes) for row in rows],
        "state": [show_bytes(row.state_bytes) for row in rows],
    }
    if _is_sharded(report):
        columns["size/device"] = [show_bytes(row.param_bytes_per_device) for row in rows]
        columns["state/device"] = [show_bytes(row.state_bytes_per_device) for row in rows]
    return columns


def _summary(report: Report) -> list[str]:
    def size(whole: int, per_device: int) -> str:
        return show_bytes(whole) + (f" ({show_bytes(per_device)} per device)" if _is_sharded(report) else "")

    savings = report.savings_percent
    lines = [
        f"Parameters: {report.param_count:,} in {size(report.param_bytes, report.param_bytes_per_device)}",
        f"Optimizer state: {size(report.state_bytes, report.state_bytes_per_device)}, "
        f"against {show_bytes(report.adamw_state_bytes)} for AdamW",
        f"Parameters, gradients and state: {abs(savings):.1f}% {'more' if savings < 0 else 'less'} than with AdamW",
    ]
    if report.buffer_bytes:
        buffer = show_bytes(report.buffer_bytes)
        lines.append(f"The state includes {buffer} for accumulation, which AdamW would need as well")
    if report.host_bytes:
        lines.append(f"{show_bytes(report.host_bytes)} of the state waits in host memory")
    lines += [f"Warning: {printable(sentence)}" for sentence in report.warnings]
    return [*lines, *report.fallbacks]


def _has_groups(report: Report) -> bool:
    return bool(report.groups.keys() - {"default"})


def _is_sharded(report: Report) -> bool:
    return report.param_bytes_per_device < report.param_bytes

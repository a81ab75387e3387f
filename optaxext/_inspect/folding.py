"""Paths that differ only in their numbers, written as one: `layers/{0..79}/kernel`."""

import collections
import itertools
import math
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence

_NUMBER = re.compile(r"([0-9]+)")

Numbers = tuple[str, ...]


def fold_paths(kinds: Mapping[str, Hashable]) -> dict[str, list[str]]:
    """Returns the paths that each folded name stands for, in natural order. Only paths of one kind are folded."""
    alike: dict[Hashable, dict[Numbers, str]] = collections.defaultdict(dict)
    for path in sorted(kinds, key=_natural_order):
        parts = _NUMBER.split(path)
        alike[tuple(parts[::2]), kinds[path]][tuple(parts[1::2])] = path
    folded: dict[str, list[str]] = {}
    for paths in alike.values():
        for block in _blocks(list(paths)):
            members = [paths[numbers] for numbers in block]
            parts = _NUMBER.split(members[0])
            parts[1::2] = map(_show_numbers, _choices(block))
            folded.setdefault("".join(parts), []).extend(members)
    return dict(sorted(folded.items(), key=lambda item: _natural_order(item[1][0])))


def _natural_order(path: str) -> list[tuple[int, str]]:
    """Puts "layers/2" before "layers/10"."""
    return [(len(part) if index % 2 else 0, part) for index, part in enumerate(_NUMBER.split(path))]


def _choices(block: Sequence[Numbers]) -> list[list[str]]:
    """Returns the numbers that occur at each place."""
    return [sorted(set(column), key=int) for column in zip(*block, strict=True)]


def _blocks(members: Sequence[Numbers]) -> Iterator[Sequence[Numbers]]:
    """Splits `members` into sets with every combination of their numbers, so that a name claims no missing path."""
    choices = _choices(members)
    if math.prod(map(len, choices)) == len(members):
        yield members
        return
    place = next(index for index, numbers in enumerate(choices) if len(numbers) > 1)
    by_number: dict[str, list[Numbers]] = collections.defaultdict(list)
    for numbers in members:
        by_number[numbers[place]].append(numbers)
    by_rest: dict[Hashable, list[Numbers]] = collections.defaultdict(list)
    for same in by_number.values():
        for block in _blocks(same):
            by_rest[frozenset(numbers[place + 1 :] for numbers in block)] += block
    yield from by_rest.values()


def _show_numbers(numbers: Sequence[str]) -> str:
    """Writes sorted numbers briefly, as in "{0..7,9}" or "{0,2,..,30}"."""
    if len(numbers) == 1:
        return numbers[0]
    steps = {int(after) - int(before) for before, after in itertools.pairwise(numbers)}
    if len(numbers) > 3 and len(steps) == 1 and steps != {1}:
        return f"{{{numbers[0]},{numbers[1]},..,{numbers[-1]}}}"
    runs = [[numbers[0]]]
    for before, number in itertools.pairwise(numbers):
        if int(number) != int(before) + 1:
            runs.append([])
        runs[-1].append(number)
    return "{" + ",".join(f"{run[0]}..{run[-1]}" if len(run) > 2 else ",".join(run) for run in runs) + "}"

"""Which run a step belongs to. Step numbers cannot tell, since a folder may hold several runs, or one that went back.

Each manifest names its run. A Checkpointer goes on with the run of the step that it restored, and otherwise begins one.
A run that goes back to an earlier step gets a new name, and remembers how far it shares the steps of the old one.
"""

import dataclasses
import secrets
from collections.abc import Mapping
from typing import NamedTuple

from optaxext.checkpoint._manifest import Manifest, Run

# By step. A manifest that cannot be read is None.
Manifests = Mapping[int, Manifest | None]


class Continuation(NamedTuple):
    """The run that a save belongs to, and the later steps that it leaves behind by going back."""

    run: Run
    abandoned: list[int]
    repeats: bool = False  # it saves once more the step at which the run stands


@dataclasses.dataclass
class Position:
    """What one Checkpointer has done: its last save, and the steps that it has restored since, each with its run."""

    saved: tuple[int, Run] | None = None
    restored: dict[int, Run] = dataclasses.field(default_factory=dict)

    def continuation(self, step: int, manifests: Manifests, *, force: bool) -> Continuation:
        """A save goes on from the last one if it can, so reading an old step to evaluate it is no rollback."""
        if self.saved is not None and self.saved[0] < step:
            return Continuation(self.saved[1], [])
        if earlier := [restored for restored in self.restored if restored < step]:
            return _resumed(max(earlier), self.restored[max(earlier)], manifests)
        if step in self.restored:
            return _resumed(step, self.restored[step], manifests)._replace(repeats=True)
        if self.saved is not None:
            last, run = self.saved
            if last == step or (force and step in steps_of(run, manifests)):
                return Continuation(run, [], repeats=True)
        return Continuation(Run(secrets.token_hex(8)), [])


def _resumed(start: int, run: Run, manifests: Manifests) -> Continuation:
    abandoned = []
    for step, manifest in manifests.items():
        if step > start and (manifest is None or manifest.run.includes(start, run)):
            abandoned.append(step)
    if abandoned:
        run = Run(secrets.token_hex(8), {**run.forked_from, run.name: start})
    return Continuation(run, abandoned)


def steps_of(run: Run, manifests: Manifests) -> dict[int, Manifest]:
    """The readable steps of `run`, in order."""
    return {step: own for step, own in sorted(manifests.items()) if own is not None and run.includes(step, own.run)}


def latest_step(manifests: Manifests, position: Position) -> int:
    """The highest step of this Checkpointer's own run, or else of the run that saved last.

    A damaged step may be of that run too. It counts, so that a restore never falls back in silence.
    """
    own = steps_of(position.saved[1], manifests) if position.saved else {}
    readable = {step: manifest for step, manifest in manifests.items() if manifest is not None}
    if readable and not own:
        newest = max(readable, key=lambda step: (readable[step].order, step))
        own = steps_of(readable[newest].run, manifests)
    return max([*own, *(manifests.keys() - readable.keys())])


def next_order(manifests: Manifests) -> int:
    return 1 + max((manifest.order for manifest in manifests.values() if manifest is not None), default=0)

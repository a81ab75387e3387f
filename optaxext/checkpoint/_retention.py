"""The only code that deletes checkpoints: which steps go, and which data nothing needs any more.

Data is deleted only if all of these hold. It has a name that a Checkpointer gives. It lies in a step's folder or in
`shared/`, and no link leads to it from the top. No manifest anywhere in the folder refers to it. No live lease
holds it, and the manifests have not changed while the leases were read. While a manifest is unreadable, its step and
all of `shared/` stay.
"""

import collections
import contextlib
import logging
import re
import time
from collections.abc import Iterator, Mapping

from optaxext.checkpoint import _manifest
from optaxext.checkpoint._folder import MANIFEST, STEP_NAME, Folder, is_link
from optaxext.checkpoint._health import is_as_sound
from optaxext.checkpoint._leases import held_names
from optaxext.checkpoint._manifest import ARRAY_NAME, SHARED, STORE_NAME, Manifest
from optaxext.checkpoint._places import Child, Place, in_parallel

_LOG = logging.getLogger("optaxext.checkpoint")
_STORE = re.compile(rf"{STORE_NAME.pattern}(\.orbax-checkpoint-tmp.*)?")
_DRAFT = re.compile(rf"{re.escape(MANIFEST)}(\.[0-9a-f]{{16}})?\.tmp")

Listings = dict[Place, dict[str, Child]]
# For the folder of each manifest, the arrays that it needs by store, or None if it cannot be read.
Needs = dict[Place, dict[Place, set[str | None]] | None]


def forget(folder: Folder, steps: list[int]) -> None:
    """Of steps that have been copied aside."""
    with _postponed_on_failure(folder):
        for step in steps:
            folder.forget(step)


def forget_oldest(folder: Folder, run_steps: Mapping[int, Manifest], saved: int, keep: int | None) -> None:
    """Of one run's steps, those beyond the newest `keep` go, unless every later step has more that is not finite."""
    if keep is None:
        return
    with _postponed_on_failure(folder):
        pinned = folder.pinned(list(run_steps)) - {saved}
        counted = [step for step in sorted(run_steps) if step <= saved and step not in pinned]
        for step in counted[:-keep]:
            later = (manifest for other, manifest in run_steps.items() if other > step)
            if any(is_as_sound(manifest, run_steps[step]) for manifest in later):
                folder.forget(step)


def sweep(folder: Folder) -> None:
    """Deletes the data of forgotten steps, and the remains of failed saves.

    The order of looking makes it safe beside other jobs. What was listed before the leases were read belongs to a job
    that still has its lease, or has failed, or has committed since, and then the manifests have changed.
    """
    root = folder.place
    with _postponed_on_failure(folder):
        listings = _listings(root)
        needs = _needs(root, listings)
        unneeded = list(_unneeded(root, listings, needs))
        latest = max((child.modified for children in listings.values() for child in children.values()), default=0)
        held = held_names(root, now=min(latest, time.time()))
        unneeded = [(place, name) for place, name in unneeded if name not in held]
        if unneeded and _needs(root, _listings(root)) != needs:
            return  # the job that changed them sweeps next
        for place, _ in unneeded:
            place.delete_file() if _DRAFT.fullmatch(place.name) or is_link(place) else place.delete_folder()
        for place in _own_folders(root, listings):
            if place.name not in held and MANIFEST not in listings[place]:
                place.delete_if_empty()


@contextlib.contextmanager
def _postponed_on_failure(folder: Folder) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        _LOG.warning("Old checkpoints in %s were not deleted, which the next save tries again: %s", folder, error)


def _listings(root: Place) -> Listings:
    """Of the folders in `root`. If there is shared data, a step that was moved deeper may need it, so of those too."""

    def listing(place: Place) -> dict[str, Child]:
        try:
            return place.children()
        except PermissionError:
            if place.name == "lost+found":
                return {}
            raise

    listings, level = {root: root.children()}, [root]
    while level:
        level = [
            place / name
            for place in level
            if place == root or (SHARED in listings[root] and not is_link(place))
            for name, child in listings[place].items()
            if child.is_folder and not _STORE.fullmatch(name)
            if SHARED in listings[root] or STEP_NAME.fullmatch(name)
        ]
        listings.update(zip(level, in_parallel(listing, level), strict=True))
    return listings


def _needs(root: Place, listings: Listings) -> Needs:
    def needs_of(place: Place) -> dict[Place, set[str | None]] | None:
        try:
            entries = _manifest.load(place / MANIFEST).entries
        except (OSError, ValueError):
            return None
        arrays = collections.defaultdict(set)
        for entry in entries:
            arrays[entry.store].add(entry.name)
        stores = {store: (root / "step" if "/" in store else place.resolved()) / store for store in arrays if store}
        return {own: arrays[store] for store, place in stores.items() for own in (place, place.resolved())}

    places = [place for place, children in listings.items() if MANIFEST in children]
    return dict(zip(places, in_parallel(needs_of, places), strict=True))


def _own_folders(root: Place, listings: Listings) -> list[Place]:
    names = [name for name, child in listings[root].items() if child.is_folder and not child.is_link]
    return [root / name for name in names if name == SHARED or STEP_NAME.fullmatch(name)]


def _unneeded(root: Place, listings: Listings, needs: Needs) -> Iterator[tuple[Place, str]]:
    """Each with the name by which a lease would hold it."""
    needed: dict[Place, set[str | None]] = collections.defaultdict(set)
    for stores in needs.values():
        for store, arrays in (stores or {}).items():
            needed[store] |= arrays
    # What a damaged manifest refers to is unknown, and someone may yet repair it.
    unknown = {own for place, stores in needs.items() if stores is None for own in (place.resolved(), root / SHARED)}
    for folder in set(_own_folders(root, listings)) - unknown:
        for name, child in listings[folder].items():
            place = folder / name
            if _DRAFT.fullmatch(name):
                yield place, folder.name
            elif _STORE.fullmatch(name) and place not in needed:
                yield place, name
            elif place in needed and folder.name == SHARED and not child.is_link:
                spare = set(filter(ARRAY_NAME.fullmatch, place.children())) - needed[place]
                yield from ((place / array, name) for array in spare)

"""A step that is in a run's way moves to a folder such as `set_aside_1`, where nothing deletes it.

A bucket cannot rename, and another job may be reading the step. So it is copied, by hard links or within the bucket,
and the original then goes as any old step does. The copy has its own shared arrays, and opens by itself.
"""

import contextlib
import itertools
import logging
import os
import posixpath

from optaxext.checkpoint._folder import MANIFEST, Folder
from optaxext.checkpoint._manifest import Manifest
from optaxext.checkpoint._places import Place, in_parallel
from optaxext.checkpoint._runs import Manifests

_PREFIX = "set_aside_"


def copy_aside(folder: Folder, steps: Manifests, new_store: Place, token: str) -> None:
    """Copies the steps, and points links such as `best` at the copies. `new_store` is being saved, and is left out."""
    aside = _free_folder(folder, set(steps))
    for step, manifest in steps.items():
        source, target = folder.step(step).resolved(), aside.step(step)
        _copy_files(source, target, _files_of(source, manifest, new_store))
        (target / MANIFEST).publish((source / MANIFEST).read(), draft=f"{MANIFEST}.{token}.tmp")
        for link in folder.links_to(step):
            link.delete_file()
            os.symlink(posixpath.relpath(target.path, folder.place.path), link.path, target_is_directory=True)
    logging.getLogger("optaxext.checkpoint").warning(
        "Steps %s of %s were set aside in %s. Open that folder to read them, or delete it.", list(steps), folder, aside
    )


def _free_folder(folder: Folder, steps: set[int]) -> Folder:
    """The first that has none of these steps yet."""
    candidates = (Folder(folder.place / f"{_PREFIX}{number}") for number in itertools.count(1))
    return next(aside for aside in candidates if steps.isdisjoint(aside.steps()))


def _files_of(step: Place, manifest: Manifest | None, new_store: Place) -> list[str]:
    if manifest is not None:
        return [f"{store}/{file}" for store, files in manifest.files.items() for file in files]
    files = [file for file in step.files() if file.name != MANIFEST and not file.path.startswith(f"{new_store.path}/")]
    return [posixpath.relpath(file.path, step.path) for file in files]


def _copy_files(source: Place, target: Place, names: list[str]) -> None:
    def copy(name: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # the step may have been left because it is damaged
            (source / name).copy_to(target / name)

    in_parallel(copy, names)

"""Where steps and stores lie in a checkpoint folder, and how a step comes and goes."""

import dataclasses
import os
import posixpath
import re
from pathlib import Path
from typing import Any

from optaxext.checkpoint import _buckets, _manifest
from optaxext.checkpoint._manifest import SHARED, Manifest
from optaxext.checkpoint._places import Place, in_parallel

MANIFEST = "optaxext.json"
STEP_NAME = re.compile(r"step_(0|[1-9][0-9]*)")

_ORBAX_FILES = {"_CHECKPOINT_METADATA", "_METADATA"}
_SEARCHED_FOLDERS = 20


@dataclasses.dataclass(frozen=True)
class Folder:
    place: Place

    def __str__(self) -> str:
        return str(self.place)

    def steps(self) -> list[int]:
        """The finished steps, in order."""
        begun = sorted(int(match[1]) for name in self.place.children() if (match := STEP_NAME.fullmatch(name)))
        return [step for step, is_there in zip(begun, in_parallel(self.has, begun), strict=True) if is_there]

    def has(self, step: int) -> bool:
        return MANIFEST in self.step(step).children()

    def step(self, step: int) -> Place:
        return self.place / f"step_{step}"

    def manifest(self, step: int) -> Manifest:
        return _manifest.load(self.step(step) / MANIFEST)

    def manifests(self) -> dict[int, Manifest | None]:
        """By step, in order. One that cannot be read is None."""

        def read(step: int) -> Manifest | None:
            try:
                return self.manifest(step)
            except (OSError, ValueError):
                return None

        steps = self.steps()
        found = zip(steps, in_parallel(read, steps), strict=True)
        # Another job's retention may have taken a step since the listing.
        return {step: manifest for step, manifest in found if manifest is not None or self.has(step)}

    def commit(self, step: int, manifest: Manifest, token: str) -> None:
        """One write makes the step appear, or replaces it."""
        (self.step(step) / MANIFEST).publish(_manifest.dump(manifest), draft=f"{MANIFEST}.{token}.tmp")

    def forget(self, step: int) -> None:
        """Makes the step disappear at once. A sweep frees its space."""
        (self.step(step) if is_link(self.step(step)) else self.step(step) / MANIFEST).delete_file()
        if isinstance(self.place, _buckets.BucketPlace):  # where a sweep would not see a folder that is empty now
            self.step(step).delete_if_empty()

    def pin_file(self, step: int) -> Place:
        """It lies beside the step, which may be a link into another run."""
        return self.place / f"step_{step}.pinned"

    def pinned(self, steps: list[int]) -> set[int]:
        """Those of `steps` that have a pin, or to which a link in this folder leads."""
        children = self.place.children()
        targets = {(self.place / name).resolved() for name, child in children.items() if child.is_link}
        return {step for step in steps if self.pin_file(step).name in children or self.step(step) in targets}

    def links_to(self, step: int) -> list[Place]:
        links = [self.place / name for name, child in self.place.children().items() if child.is_link]
        return [link for link in links if link.resolved() == self.step(step)]

    def can_share(self) -> bool:
        """A linked `shared/` is another run's, whose retention knows nothing of this one's steps."""
        return not is_link(self.place / SHARED)

    def why_empty(self) -> str | None:
        """For a folder with no step that seems to hold a checkpoint all the same, what to do about it."""
        children = self.place.children()
        if MANIFEST in children:
            rename = "" if STEP_NAME.fullmatch(self.place.name) else ", after renaming this one to step_ and a number"
            return f"{self} is one step's own folder. Pass its parent, {self.place / '..'}{rename}."
        # Orbax and Flax end the name of a run's step with its number.
        folders = [self.place / name for name in sorted(children) if children[name].is_folder and name[-1].isdigit()]
        for folder in [self.place, *folders[:_SEARCHED_FOLDERS]]:
            try:
                names = {*folder.children(), *(folder / "default").children()}
            except PermissionError:
                continue
            if names & _ORBAX_FILES:
                return (
                    f"{folder} is a checkpoint of plain Orbax, which a Checkpointer does not open. Restore it with "
                    "Orbax, pass the result to optaxext.checkpoint.upgrade, or Optax's state to "
                    "optaxext.interop.from_optax, and give the Checkpointer a folder of its own."
                )
        return None


def is_link(place: Place) -> bool:
    return place.resolved() != place


class _NotAFolderError(NotADirectoryError, ValueError):
    """A bad path, and a bad argument: callers catch either."""


def checked_folder(directory: Any) -> Folder:
    text = os.fspath(directory) if isinstance(directory, str | os.PathLike) else None
    if not (isinstance(text, str) and text):
        raise ValueError(f"directory must be a path, or a gs:// or s3:// URL, got {directory!r}.")
    if "://" in text:
        scheme, _, rest = text.partition("://")
        if scheme not in _buckets.SCHEMES or not re.fullmatch(r"\w[\w.-]*(/.*)?", rest) or ".." in rest.split("/"):
            raise ValueError(f"directory cannot be {text}. Pass gs://bucket/run or s3://bucket/run, or mount it.")
        return Folder(_buckets.in_bucket(scheme, posixpath.normpath(rest)))
    if re.match(rf"({'|'.join(_buckets.SCHEMES)}):/", text):
        raise ValueError(f"directory is {text}, as pathlib makes of a URL. Pass the URL as a string or an epath.Path.")
    path = Path(text).expanduser().resolve()
    if "\\" in path.as_posix():
        raise ValueError(f"directory cannot be {path}, since Orbax reads a backslash as a slash. Pass another name.")
    existing = next(folder for folder in (path, *path.parents) if folder.exists())
    if not existing.is_dir():
        raise _NotAFolderError(f"directory cannot be {path}, since {existing} is a file. Pass a folder.")
    return Folder(Place(path.as_posix()))

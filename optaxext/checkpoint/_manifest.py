"""The JSON file that lists a step's entries and the checksums of its files. A step exists once its manifest does."""

import dataclasses
import json
import re
import zlib
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from optaxext.checkpoint._keys import Key
from optaxext.checkpoint._places import Place
from optaxext.checkpoint._values import Entry

FORMAT_VERSION = 1
SHARED = "shared"
STORE_NAME = re.compile(r"arrays-[0-9a-f]{16}")
ARRAY_NAME = re.compile(r"a\d+")

_STORE_PATH = re.compile(rf"(\.\./{SHARED}/)?{STORE_NAME.pattern}")


class Checksum(NamedTuple):
    size: int
    crc32: int


@dataclasses.dataclass(frozen=True)
class Run:
    """`forked_from` has the last step that this run shares with each run that it went back on.

    Steps from before version 0.3.0 name no run, and count as one.
    """

    name: str = ""
    forked_from: dict[str, int] = dataclasses.field(default_factory=dict)

    def includes(self, step: int, saved_by: "Run") -> bool:
        return saved_by.name == self.name or step <= self.forked_from.get(saved_by.name, -1)


@dataclasses.dataclass(frozen=True)
class Manifest:
    """`files` maps each store, by its path from the step's folder, to the files in it that this step needs."""

    entries: list[Entry]
    files: dict[str, dict[str, Checksum]]
    run: Run = dataclasses.field(default_factory=Run)
    order: int = 0  # above that of every step which was in the folder when this one was saved
    nonfinite: dict[str, str] | None = None  # "nan" or "inf" for each leaf that holds one; None if nobody looked

    def files_for(self, entries: list[Entry]) -> dict[str, dict[str, Checksum]]:
        """The files that reading these entries touches: their own, and those that belong to no single array."""
        wanted = {(entry.store, entry.name) for entry in entries}
        stores = {store for store, _ in wanted}
        return {
            store: {
                file: sums for file, sums in files.items() if not array_of(file) or (store, array_of(file)) in wanted
            }
            for store, files in self.files.items()
            if store in stores
        }


def array_of(file: str) -> str | None:
    """The array that this file of a store belongs to, if it belongs to only one."""
    first = file.partition("/")[0]
    return first if ARRAY_NAME.fullmatch(first) else None


def dump(manifest: Manifest) -> bytes:
    """Four lines. The first holds the checksum of the others."""
    entries = json.dumps([_as_json(entry) for entry in manifest.entries])
    about = json.dumps({"run": vars(manifest.run), "order": manifest.order, "nonfinite": manifest.nonfinite})[1:-1]
    body = f'{about},\n"entries": {entries},\n"files": {json.dumps(manifest.files)}}}\n'.encode()
    return _header(body) + body


def load(file: Place) -> Manifest:
    return parse(file.read(), file)


def parse(data: bytes, path: object) -> Manifest:
    """Raises a ValueError that names the file, unless it is intact and of a version that this release reads."""
    version = re.match(rb'\{\s*"format": "optaxext",\s*"version": (\d+),', data)
    if version and int(version[1]) != FORMAT_VERSION:
        raise ValueError(
            f"{path} is in checkpoint format version {int(version[1])}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade optaxext."
        )
    body = data.partition(b"\n")[2]
    if data != _header(body) + body:
        raise ValueError(f"{path} is damaged: it does not match its checksum. Restore another step.")
    parsed = json.loads(data)
    files = {store: {file: Checksum(*sums) for file, sums in own.items()} for store, own in parsed["files"].items()}
    entries = [_from_json(entry) for entry in parsed["entries"]]
    manifest = Manifest(entries, files, Run(**parsed.get("run", {})), parsed.get("order", 0), parsed.get("nonfinite"))
    if not _stays_inside(manifest):
        raise ValueError(f"{path} is damaged: it points outside its checkpoint. Restore another step.")
    return manifest


def _header(body: bytes) -> bytes:
    return f'{{"format": "optaxext", "version": {FORMAT_VERSION}, "crc32": {zlib.crc32(body)},\n'.encode()


def _as_json(entry: Entry) -> dict[str, Any]:
    fields = vars(entry) | {"key": {name: value for name, value in entry.key._asdict().items() if value}}
    return {name: value for name, value in fields.items() if value is not None}


def _from_json(fields: dict[str, Any]) -> Entry:
    return dataclasses.replace(Entry(**fields), key=Key(**fields["key"]), shape=tuple(fields["shape"]))


def _stays_inside(manifest: Manifest) -> bool:
    files = [PurePosixPath(file) for own in manifest.files.values() for file in own]
    stored = [entry for entry in manifest.entries if entry.text is None]
    return (
        all(_STORE_PATH.fullmatch(store) for store in manifest.files)
        and not any(file.is_absolute() or ".." in file.parts for file in files)
        and all(entry.store in manifest.files and ARRAY_NAME.fullmatch(entry.name or "") for entry in stored)
    )

"""`rename`: old path prefixes to new ones, for parameters and for their optimizer state alike."""

import collections
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from optaxext._tree.paths import quote_paths
from optaxext.checkpoint._keys import Key


def checked_rename(rename: Any) -> dict[str, str]:
    if rename is None:
        return {}
    if not (isinstance(rename, Mapping) and all(isinstance(name, str) for pair in rename.items() for name in pair)):
        raise ValueError(f'rename must map old path prefixes to new ones, got {rename!r}. Pass {{"old": "new"}}.')
    return {old.strip("/"): new.strip("/") for old, new in rename.items()}


def new_keys(saved: Collection[Key], wanted: Collection[Key], rename: Mapping[str, str]) -> dict[Key, Key]:
    """What each saved key is called now. A prefix may start at the top of the tree, or at that of the parameters."""
    if not rename:
        return {key: key for key in saved}
    renamer = _Renamer(saved, wanted, rename)
    keys = {key: renamer.state_key(key) if key.state else Key(path=renamer.plain_path(key.path)) for key in saved}
    # A script that resumes again and again keeps its rename after the checkpoints have taken the new names.
    names = {f"/{name}/" for key in saved for name in (key.path, key.root, key.group)}
    idle = [old for old, new in rename.items() if not any(f"/{old}/" in name or f"/{new}/" in name for name in names)]
    if idle := [old for old in idle if old]:
        paths = quote_paths(dict.fromkeys(key.path for key in saved if key.path))
        raise ValueError(f"rename has {quote_paths(idle)}, which starts no saved path. Use a prefix of {paths}.")
    if merged := [str(key) for key, count in collections.Counter(keys.values()).items() if count > 1]:
        raise ValueError(f"rename sends several saved entries to {'; '.join(merged)}. Give each a name of its own.")
    return keys


class _Renamer:
    def __init__(self, saved: Collection[Key], wanted: Collection[Key], rename: Mapping[str, str]) -> None:
        self._rename = rename
        self._plain = {key.path for key in wanted if not key.state}
        self._groups, self._roots = {key.group for key in wanted}, {key.root for key in wanted}
        self._wanted_parameters = {key.path for key in wanted if key.is_per_parameter}
        self._parameters = {key.path for key in saved if key.is_per_parameter}
        # Where the parameters themselves sit: "params" for {"params": ..., "opt_state": ...}.
        splits = (split for key in saved if not key.state for split in _splits(key.path))
        self._tops = sorted({top for top, rest in splits if rest in self._parameters and top})

    def plain_path(self, path: str) -> str:
        if "" not in self._rename and (new := self._apply(path)) != path:
            return _unless_done(path, new, self._plain)
        options = [(top, _join(top, self._apply(rest))) for top, rest in _splits(path)]
        for top, new in options:
            if new != path and new in self._plain and (top in self._tops or path not in self._plain):
                return new
        return path

    def state_key(self, key: Key) -> Key:
        group = key.group if key.group in self._groups else self._rename.get(key.group, key.group)
        root = self._apply(key.root)
        path = key.path
        if key.is_per_parameter:
            path = _unless_done(path, self._parameter_path(path), self._wanted_parameters)
        return key._replace(root=root if root in self._roots else key.root, group=group, path=path)

    def _parameter_path(self, path: str) -> str:
        if (new := self._apply(path)) != path:
            return new
        for top in self._tops:
            moved = self._apply(top)
            if (new := self._apply(f"{top}/{path}")).startswith(moved + "/") and new != f"{moved}/{path}":
                return new.removeprefix(moved + "/")
        return path

    def _apply(self, path: str) -> str:
        """The longest prefix of whole segments wins."""
        for prefix, rest in [(path, ""), *reversed(list(_splits(path)))]:
            if prefix in self._rename:
                return _join(self._rename[prefix], rest)
        return path


def _unless_done(old: str, new: str, wanted: Collection[str]) -> str:
    """With {"a": "a/b"}, a path that an earlier restore has renamed still starts with the old prefix."""
    return old if old in wanted and new not in wanted else new


def _splits(path: str) -> Iterator[tuple[str, str]]:
    segments = path.split("/")
    return (("/".join(segments[:cut]), "/".join(segments[cut:])) for cut in range(len(segments)))


def _join(*parts: str) -> str:
    return "/".join(filter(None, parts))

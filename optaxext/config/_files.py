"""Reading and writing config files."""

import os
import pathlib
import shutil
import uuid
from collections.abc import Mapping
from typing import Any

import jax

from optaxext._tree.checks import is_traced
from optaxext.config._build import build, build_node
from optaxext.config._data import MAX_BYTES, TOO_DEEP, plain_copy
from optaxext.config._formats import FORMATS, decode
from optaxext.config._nodes import ConfigError, KeyPath, Lines, Node, Parsed, show
from optaxext.config._overrides import Applied, Overrides, apply_overrides
from optaxext.config._prefixed_integers import check_and_settle_integers

_TOO_LARGE = f"The file is larger than {MAX_BYTES // 2**20} MiB, which is the limit for a config."


def load(path: str | os.PathLike[str], overrides: Overrides | None = ()) -> dict[str, Any]:
    """Reads a YAML, TOML or JSON config, applies `overrides`, and checks the result. It runs no code from the file.

    ```python
    import pathlib, optaxext as ox

    pathlib.Path("run.yaml").write_text("{optimizer: adamw, learning_rate: 1e-3}")
    config = ox.config.load("run.yaml", ["optimizer.b1=0.8"])
    assert config == {"optimizer": {"name": "adamw", "b1": 0.8}, "learning_rate": 0.001}
    ```

    Args:
        path: A file whose name ends in .yaml, .yml, .toml or .json.
        overrides: Strings such as "groups.embed.learning_rate=3e-4", with values in YAML, or a mapping from such
            paths to values. They apply in order, and may add keys.

    Returns:
        The config as a plain dict, for `build`.

    Raises:
        ValueError: For any mistake, with the file, the line or override, the key's path and the remedy.
        OSError: If the file cannot be read.
    """
    file = _as_path("load(path, overrides)", path)
    lines: Lines = {}
    applied: list[Applied] = []
    try:
        data, lines, blanks = _read(file)
        config = plain_copy(data)
        apply_overrides(config, overrides, applied)
        root = Node(config, blanks=frozenset(blanks) - {change.path for change in applied})
        check_and_settle_integers(config, lambda: build_node(root.holding(plain_copy(config))))
    except ConfigError as error:
        raise ValueError(f"{os.fspath(path)}{_origin(error, lines, applied)}: {error}") from error.__cause__
    return config


def dump(config: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Checks `config`, and writes it in the format of the suffix, with its groups in order.

    The file is replaced in one step, so a failure leaves an earlier one as it was.

    ```python
    import optaxext as ox

    config = {"optimizer": {"name": "adafactor", "clipping_threshold": None}, "accumulate": 4}
    ox.config.dump(config, "run.toml")
    assert ox.config.load("run.toml") == config
    ```

    Args:
        config: A mapping, as `build` takes.
        path: A file whose name ends in .yaml, .yml, .toml or .json.
    """
    file = _as_path("dump(config, path)", path)
    try:
        build(config)
        if any(map(is_traced, jax.tree.leaves(plain_copy(config)))):
            raise ConfigError("It holds a traced value. Dump it outside jit and vmap.")
        _, write = FORMATS[file.suffix.lower()]
        # A no-break space that is meant must survive `decode`. Every writer puts it in double quotes.
        content = write(plain_copy(config)).replace("\xa0", "\\u00a0").encode()
        if len(content) > MAX_BYTES:
            raise ConfigError(_TOO_LARGE)
    except (ConfigError, UnicodeEncodeError) as error:
        raise ValueError(f"{os.fspath(path)} was not written: {error}") from error.__cause__
    try:
        _replace(file.resolve(), content)
    except OSError as error:
        # Name the user's file, not the temporary one.
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error


def _as_path(call: str, path: Any) -> pathlib.Path:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path must be the name of a file, got {show(path)}. Call config.{call}.")
    file = pathlib.Path(path).expanduser()
    if file.suffix.lower() not in FORMATS:
        raise ValueError(f"{path}: The suffix {file.suffix!r} names no format. End it in one of {', '.join(FORMATS)}.")
    return file


def _read(file: pathlib.Path) -> Parsed:
    parse, _ = FORMATS[file.suffix.lower()]
    with file.open("rb") as stream:
        raw = stream.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise ConfigError(_TOO_LARGE)
    try:
        parsed = parse(decode(raw))
    except ConfigError:
        raise
    except RecursionError:
        raise ConfigError(TOO_DEEP) from None
    except (ValueError, OverflowError, AssertionError) as error:  # a huge integer or escape, or an unknown %YAML
        raise ConfigError(str(error)) from None
    if parsed.data is None:
        raise ConfigError("The file holds no settings. Give at least an optimizer, such as adafactor.")
    return parsed


def _origin(error: ConfigError, lines: Lines, applied: list[Applied]) -> str:
    """Names the override or the line that an error comes from, as a phrase to follow the file's name."""
    if applied and not applied[-1].path:
        return f", override {show(applied[-1].text)}"
    for text, path in reversed(applied):
        if error.path and _overlap(path, error.path):
            return f", override {show(text)}"
    path = error.path
    while path and path not in lines:  # an item of a list has the line of its key
        path = path[:-1]
    line = error.line or lines.get(path)
    return f", line {line}" if line else ""


def _overlap(one: KeyPath, other: KeyPath) -> bool:
    """Whether one path lies at or under the other."""
    return one[: len(other)] == other[: len(one)]


def _replace(file: pathlib.Path, content: bytes) -> None:
    temporary = file.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as stream:
            if file.exists():
                shutil.copymode(file, temporary)
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(temporary, file)
    finally:
        temporary.unlink(missing_ok=True)

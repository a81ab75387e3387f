"""What resuming needs beside a `Checkpointer`: a record of whose folder it is, and a clean stop on Ctrl-C."""

import contextlib
import json
import os
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import optaxext as ox

_RECORD = "demo-run.json"

# It changes nothing while the gradients are finite, so the record leaves it out. It saves a step's memory.
_UNRECORDED = ("on_nonfinite", "restart")


def claim_folder(folder: str, settings: dict[str, Any], has_steps: bool) -> None:
    """Records `settings` in a folder with no saved step, and otherwise raises unless they are the recorded ones."""
    settings = settings | {"config": _as_recorded(settings["config"])}
    if not has_steps:
        Path(folder).mkdir(parents=True, exist_ok=True)
        with Path(folder, _RECORD).open("w", encoding="utf-8") as file:
            json.dump(settings, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        return
    record = _read_record(folder)
    if not record:
        raise ValueError(f"{folder!r} holds checkpoints, but no valid {_RECORD}. Pass another folder.")
    # Compared as text, since the order of groups matters. Records of 0.1 and 0.2 lack the later settings.
    changed = [name for name in record if name in settings and json.dumps(settings[name]) != json.dumps(record[name])]
    if changed:
        raise ValueError(
            f"{folder!r} holds a run with different {' and '.join(changed)}. "
            f"Repeat that run's arguments (see {_RECORD} there), or pass another folder."
        )


def recorded_config(folder: str, overrides: list[str]) -> dict[str, Any] | None:
    """Reads the config of the run that `folder` holds, and applies `overrides`. Returns None if it holds no run."""
    config = _read_record(folder).get("config")
    if not isinstance(config, dict) or not any(Path(folder).glob("step_*")):
        return None
    if isinstance(config.get("accumulate"), dict):
        config["accumulate"].setdefault(*_UNRECORDED)
    with tempfile.TemporaryDirectory() as scratch:  # overrides are applied as a file is loaded
        file = Path(scratch, "recorded.json")
        file.write_text(json.dumps(config), encoding="utf-8")
        return ox.config.load(file, overrides)


def _read_record(folder: str) -> dict[str, Any]:
    """Reads the settings of the run in `folder`. They are empty if the record is missing or damaged."""
    try:
        record = json.loads(Path(folder, _RECORD).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    is_whole = isinstance(record, dict) and {"data", "seed", "config", "model"} <= record.keys()
    return record if is_whole else {}


def _as_recorded(config: dict[str, Any]) -> dict[str, Any]:
    window = config.get("accumulate")
    if not isinstance(window, dict):
        return config
    return config | {"accumulate": dict(entry for entry in window.items() if entry != _UNRECORDED)}


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Notes the first Ctrl-C or SIGTERM in a list, so that the step under way can finish. A second one acts as usual.

    An exception in mid-step would lose the state, which that step has been given to overwrite.
    """
    received: list[int] = []

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(number: int, frame: FrameType | None) -> None:
        received.append(number)
        restore()

    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    for number in previous:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()

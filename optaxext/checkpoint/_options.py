"""The options that `restore` and `upgrade` share."""

import dataclasses
from typing import Any

from optaxext._tree.checks import check_choice, check_flag
from optaxext.checkpoint._renaming import checked_rename


@dataclasses.dataclass
class RestoreOptions:
    missing: str = "error"
    extra: str = "error"
    rename: Any = None
    hyperparams: str = "error"
    schedules: str = "check"
    restart_corrections: bool = False
    resize: bool = False

    def __post_init__(self) -> None:
        check_choice("missing", self.missing, ("error", "init"))
        check_choice("extra", self.extra, ("error", "skip"))
        check_choice("hyperparams", self.hyperparams, ("error", "saved", "like"))
        check_choice("schedules", self.schedules, ("check", "keep", "restart"))
        check_flag("restart_corrections", self.restart_corrections)
        check_flag("resize", self.resize)
        self.rename = checked_rename(self.rename)

"""The public face of checkpoints: argument checks, which steps are saved, and the background thread."""

import contextlib
import dataclasses
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

from optaxext._tree.checks import check_count, check_flag, is_traced
from optaxext.checkpoint._background import Background, interrupt_deferred
from optaxext.checkpoint._folder import checked_folder
from optaxext.checkpoint._health import is_as_sound
from optaxext.checkpoint._hosts import HostError, Team, whose
from optaxext.checkpoint._options import RestoreOptions
from optaxext.checkpoint._restoring import restore
from optaxext.checkpoint._retention import sweep
from optaxext.checkpoint._runs import Position, latest_step, steps_of
from optaxext.checkpoint._saving import Policy, Save, savable_leaves

_LOG = logging.getLogger("optaxext.checkpoint")
_MAX_STEP = 2**63 - 1


class Checkpointer:
    """Saves any tree of parameters and state in the background, and restores it into a changed optimizer or model.

    A step appears whole or not at all, and is checked before it is read. Under `jax.distributed`, every process calls
    `save` and `restore`, on a folder that they share.

    A Checkpointer goes on with the run that it restores, and otherwise begins a new one. It deletes only that run's
    steps, so use one object for both.

    In a bucket, saving needs the rights to list, read, write and delete, and restoring only the first two. The store
    must replace objects atomically and list every finished write, as Cloud Storage and S3 do. A run can be copied
    between a disk and a bucket, while no job is saving at the destination.

    - Versioning and soft delete still charge for what retention deletes. Under a hierarchical namespace, retention also
      removes the folders that it empties, if it has that right. Zonal buckets are not supported.
    - Google's credentials file must hold a service account's key or a user's own login. TensorStore reads no federated
      or impersonated credentials, so those raise a `ValueError`. On Google's own machines they log a warning instead,
      and the arrays move under the machine's service account. With `STORAGE_EMULATOR_HOST`, `gcsfs` sends none.
    - On S3, TensorStore takes the region, the endpoint (`AWS_ENDPOINT_URL`) and the addressing style that `s3fs`
      resolves. For a store that takes only virtual hosts, put `addressing_style = virtual` under `s3` in your AWS
      config file. TensorStore ignores `AWS_CA_BUNDLE`, so set `TENSORSTORE_CA_BUNDLE` too.
    - Throttling and server errors are retried for about half a minute. A transfer of arrays that stalls is tried again
      after two minutes, or after `TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS`.

    ```python
    import jax.numpy as jnp, optaxext as ox

    params = {"kernel": jnp.ones((256, 128))}
    run = {"params": params, "opt_state": ox.adafactor(1e-2).init(params)}
    with ox.checkpoint.Checkpointer("checkpoints") as checkpointer:
        checkpointer.save(200, run)
        run = checkpointer.restore(run)
    ```

    Args:
        directory: A folder on a local or mounted file system, which the first save makes, or a `gs://` or `s3://` URL.
        save_interval: `save` ignores a step that is not a multiple of this.
        max_checkpoints: How many of the run's highest steps to keep, besides pinned ones and the last that is free of
            NaNs. None keeps all.
        compress: Whether to compress arrays, with Zstandard.
        incremental: Whether to store an array only once while it stays the same, as a frozen one does.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        save_interval: int = 1,
        max_checkpoints: int | None = 5,
        compress: bool = True,
        incremental: bool = False,
    ) -> None:
        check_count("save_interval", save_interval, 1, _MAX_STEP, hint="Pass 1 to save every step.")
        if max_checkpoints is not None:
            check_count("max_checkpoints", max_checkpoints, 1, hint="Pass None to keep every step.")
        check_flag("compress", compress)
        check_flag("incremental", incremental)
        self._folder = checked_folder(directory)
        self._interval = int(save_interval)
        self._policy = Policy(max_checkpoints and int(max_checkpoints), bool(compress), bool(incremental))
        self._pending: Background | None = None
        self._position = Position()
        self._has_swept = False

    def save(self, step: int, tree: Any, force: bool = False) -> bool:
        """Starts saving `tree` if `step` is due, and says whether it did. `tree` may then be donated or changed.

        A step is due if it is a multiple of `save_interval`. After a restore of an earlier step, the first save moves
        the run's later steps to a folder `set_aside_1`, as it does another run's step of the same number. If an earlier
        save has failed, this raises its `OSError`.

        Args:
            step: The number of the step, from 0.
            tree: Arrays, PRNG keys, and Python numbers, strings and bytes, in any containers.
            force: Whether to save a step that is not due, and to replace another run's step of that number.

        Returns:
            Whether a save was started.
        """
        step = _checked_step(step)
        if self._pending is not None and not self._pending.is_alive():
            self.wait()
        if not force and step % self._interval:
            return False
        with contextlib.ExitStack() as cleanup:
            team = cleanup.enter_context(Team(f"save step {step}"))
            self.wait()
            with self._as_failure_of(step, team):
                team.follow(self._sweep_once)
            leaves = savable_leaves(tree)
            save = Save(team, self._folder, step, dataclasses.replace(self._policy, force=force), self._position)
            with self._as_failure_of(step, team), interrupt_deferred():
                finish = save.start(leaves, cleanup)
                self._pending = Background(step, finish, cleanup.pop_all())
        return True

    def steps(self) -> list[int]:
        """The finished steps of all runs in the folder, lowest first. It waits for this Checkpointer's own save.

        Returns:
            Their numbers. The list is empty if the folder does not exist yet.
        """
        self.wait()
        steps = self._folder.steps()
        if not steps and (hint := self._folder.why_empty()):
            raise _NoSuchStepError(hint)  # or the caller would start from scratch
        return steps

    def latest_step(self) -> int | None:
        """The step that `restore` takes by default: the highest of this Checkpointer's run, or of the last to save.

        Returns:
            Its number, or None if there is no step.
        """
        return latest_step(self._folder.manifests(), self._position) if self.steps() else None

    def pin(self, step: int) -> None:
        """Keeps a saved step, beyond `max_checkpoints` and for every later job, until `unpin`.

        Args:
            step: One of `steps()`.
        """
        self.wait()
        self._require_step(step := _checked_step(step))
        self._folder.pin_file(step).write(b"")
        self._folder.place.flush()

    def unpin(self, step: int) -> None:
        """Lets a later save delete the step, once it is old.

        Args:
            step: One that was pinned.
        """
        self._folder.pin_file(_checked_step(step)).delete_file()

    def restore(
        self,
        like: Any,
        *,
        step: int | None = None,
        missing: Literal["error", "init"] = "error",
        extra: Literal["error", "skip"] = "error",
        rename: Mapping[str, str] | None = None,
        hyperparams: Literal["error", "saved", "like"] = "error",
        schedules: Literal["check", "keep", "restart"] = "check",
        restart_corrections: bool = False,
        resize: bool = False,
    ) -> Any:
        """The saved values, in the containers, boxes, dtypes and shardings of `like`.

        Optimizer state is matched by state type, field and parameter path, and converted if an earlier version stored
        it. A newly added wrapper starts fresh. One `ValueError` lists all that is missing, misshapen or damaged. If
        `like` holds the `opt_state` of a fresh `nnx.Optimizer` without its `step`, that optimizer's `step` is set, to
        the state's count of updates or else to the step's number.

        Under `resize`, a parameter that grows must be a real array in `like`, and so must its average. Each process
        holds the resized leaves whole in host memory. A fused matrix is resized at its end, and not part by part.

        - New entries of a momentum, an open window and Kahan's remainder start at zero, and those of an average at
          their weights. int8 momentum is rounded once more if the new shape has other blocks.
        - The second moments of Optax's optimizers start new rows at the old rows' mean. Ours start them from their
          first gradient, and with `eps=0`, as in `presets.torch`, only the RMS clip bounds their steps.
        - Factored moments are converted if the new shape is factored otherwise.

        Args:
            like: A tree as it is at the start of a run. Its leaves may be `jax.ShapeDtypeStruct`s.
            step: None means `latest_step()`.
            missing: "init" starts a leaf that the checkpoint lacks as it is in `like`.
            extra: "skip" leaves out layers that were saved and that `like` lacks. A whole part of a run, such as its
                optimizer's state, can be left out without it.
            rename: Old path prefixes, mapped to new ones.
            hyperparams: Which value holds where a constant under `optax.inject_hyperparams` differs: the "saved" one,
                or that in "like".
            schedules: "check" refuses a schedule that ended before the saved step, and "keep" accepts it. "restart"
                reads all from step 0, as `restart_schedules` does. The check sees the schedules of our optimizers and
                groups that count steps, if `like` comes from `tx.init` in the same process.
            restart_corrections: Where a new parameter joins Optax's Adam, start its bias correction again, in place of
                estimating its second moment. The old ones' steps then shrink for a while: with the default betas, to
                0.15 at step 12, 0.5 at step 300 and 0.8 at step 1,000. Never use it with RAdam, Adamax or NovoGrad,
                whose old parameters would step many times too far.
            resize: Where a shape differs, as a grown vocabulary's does, restore the leading entries along each axis
                and take the rest from `like`. Optimizer state follows, and each resized leaf is logged.

        Returns:
            A tree like `like`.
        """
        options = RestoreOptions(missing, extra, rename, hyperparams, schedules, restart_corrections, resize)
        asked = None if step is None else _checked_step(step)
        with Team("restore the latest step" if asked is None else f"restore step {asked}") as team:
            self.wait()
            self._require_step(asked)
            step = int(team.follow(self._step_to_resume)) if asked is None else int(team.follow(lambda: asked))
            manifest = self._folder.manifest(step)
            tree, notes = restore(team, self._folder, step, manifest, like, options)
        self._position.restored[step] = manifest.run
        if notes:
            warnings.warn(" ".join(notes), stacklevel=2)
        return tree

    def wait(self) -> None:
        """Returns once the save under way is stored. Raises an `OSError` if it failed."""
        if (pending := self._pending) is not None:
            pending.done.wait()
            self._pending = None
            if (error := pending.take_error()) is not None:
                raise self._failure(pending.step, error) from error

    def close(self) -> None:
        """Waits for the last save, as leaving a `with` block does."""
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _sweep_once(self) -> None:
        if not self._has_swept:
            sweep(self._folder)  # a killed save may have left the disk full
            self._has_swept = True

    def _step_to_resume(self) -> int:
        """`latest_step`, with a line in the log if the user may want another."""
        manifests = self._folder.manifests()
        step = latest_step(manifests, self._position)
        if step != max(manifests):
            _LOG.warning(
                "Resuming the latest run in %s at step %d. The higher steps are not its own.", self._folder, step
            )
        if (manifest := manifests[step]) is not None and "nan" in (manifest.nonfinite or {}).values():
            sounder = [
                other for other, own in steps_of(manifest.run, manifests).items() if not is_as_sound(manifest, own)
            ]
            if sounder:
                _LOG.warning("Step %d holds NaNs. To go back to before them, pass one of step=%s.", step, sounder)
        return step

    def _require_step(self, step: int | None) -> None:
        steps = self._folder.steps()
        if not steps:
            hint = self._folder.why_empty()
            raise _NoSuchStepError(hint or f"{self._folder} holds no checkpoint. Restore only if steps() is not empty.")
        if step is not None and step not in steps:
            raise _NoSuchStepError(f"step must be one of {steps}, the steps in {self._folder}, got {step}.")

    @contextlib.contextmanager
    def _as_failure_of(self, step: int, team: Team) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            team.report(error)
            raise self._failure(step, error) from error

    def _failure(self, step: int, error: BaseException) -> OSError:
        cause = f"{'' if isinstance(error, HostError) else whose()}{error}"
        message = f"Step {step} was not saved in {self._folder}, and earlier steps are unharmed: {cause}"
        return OSError(error.errno, message) if isinstance(error, OSError) and error.errno else OSError(message)


class _NoSuchStepError(FileNotFoundError, ValueError):
    """A missing file, and a bad argument: callers catch either."""


def _checked_step(step: Any) -> int:
    if is_traced(step):
        raise ValueError("step is being traced, and a Checkpointer needs its value. Call it outside jit.")
    check_count("step", step, 0, _MAX_STEP, hint="Pass the number of steps taken.")
    return int(step)

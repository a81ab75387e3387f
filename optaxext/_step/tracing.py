"""One call of a step: its arguments, the loss and the optimizer on them, and the traces that plans share."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from optaxext._step.arguments import (
    is_trained,
    trainable,
    with_static_modules,
    with_statics,
    without_static_modules,
    without_statics,
)
from optaxext._step.keywords import Recipients, find_recipients
from optaxext._step.options import Options
from optaxext._step.update import traced_optimizer, updated
from optaxext._tree.boxes import unbox
from optaxext._tree.paths import Leaves

Result = TypeVar("Result")


class Traces:
    """The traces that the plans for one call share. They are kept no longer, since they may hold outer tracers."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}
        self.is_open = False

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self.is_open = True
        try:
            yield
        finally:
            self.is_open, self._known = False, {}

    def get(self, key: Hashable, trace: Callable[[], Result]) -> Result:
        known = self._known
        if key not in known:
            known[key] = trace()
        return cast(Result, known[key])


@dataclasses.dataclass(frozen=True)
class Call:
    """One call's arguments, which may be abstract, and one of the devices that it runs on."""

    options: Options
    params: Any
    state: Any
    args: Sequence[Any]
    keywords: Mapping[str, Any]
    device: Any = None
    recipients: Recipients = dataclasses.field(default_factory=Recipients)  # which `routed` fills in
    traces: Traces = dataclasses.field(default_factory=Traces)

    @classmethod
    def of(cls, options: Options, params: Any, state: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> "Call":
        """Makes a call of the user's arguments, which may hold what `jit` does not take."""
        if options.static_argnums and max(options.static_argnums) > len(args):
            _check_static_argnums(options, len(args))
        return cls(options, with_statics(params), state, *with_static_modules((args, keywords)))

    def routed(self) -> "Call":
        """Returns this call with the recipients of each keyword. To find them may take a trace of the optimizer."""
        trace = functools.partial(traced_optimizer, self.options, self.params, self.state)
        recipients = find_recipients(self.options, 1 + len(self.args), self.keywords, trace)
        return dataclasses.replace(self, recipients=recipients)

    @property
    def loss_keywords(self) -> dict[str, Any]:
        return {name: value for name, value in self.keywords.items() if name in self.recipients.loss}

    @property
    def optimizer_keywords(self) -> dict[str, Any]:
        return {name: value for name, value in self.keywords.items() if name in self.recipients.optimizer}

    @property
    def traced(self) -> tuple[Any, ...]:
        """All but the static arguments."""
        static = self.options.static_argnums
        return (
            self.params,
            self.state,
            [arg for at, arg in enumerate(self.args, 1) if at not in static],
            dict(self.keywords),
        )

    @property
    def statics(self) -> tuple[Any, ...]:
        return tuple(arg for at, arg in enumerate(self.args, 1) if at in self.options.static_argnums)

    @property
    def types(self) -> list[Any]:
        """The types of the flat arguments."""
        return [jax.typeof(leaf) for leaf in jax.tree.leaves(self.traced)]

    @property
    def attention_device(self) -> Any:
        """The device for which attention is fused, or None if it runs as written."""
        return (self.device or jax.local_devices()[0]) if self.options.fuse_attention else None

    @functools.cached_property
    def leaf_positions(self) -> Mapping[str, int]:
        """Where each trainable leaf is among the flat arguments, in their order."""
        places = [at for at, leaf in enumerate(jax.tree.leaves(self.params)) if is_trained(leaf)]
        nodes = Leaves.of(jax.tree.unflatten(jax.tree.structure(trainable(self.params)), places)).nodes
        return {path: unbox(node) for path, node in nodes.items() if unbox(node) is not None}

    def on(self, flat: Sequence[Any]) -> "Call":
        """Returns this call with other arrays for its flat arguments."""
        params, state, args, keywords = jax.tree.unflatten(jax.tree.structure(self.traced), flat)
        own, static = iter(args), self.options.static_argnums
        args = [arg if at in static else next(own) for at, arg in enumerate(self.args, 1)]
        return dataclasses.replace(self, params=params, state=state, args=args, keywords=keywords)

    def output(self, params: Any) -> Any:
        """Calls `loss_fn` on `params` and this call's other arguments."""
        args, keywords = without_static_modules(self.args), without_static_modules(self.loss_keywords)
        return self.options.loss_fn(without_statics(params), *args, **keywords)

    def remembered(self, name: Hashable, trace: Callable[[], Result]) -> Result:
        """Returns `trace()`, which runs only once for a `name` and arguments like these while a step is planned."""
        if not self.traces.is_open:
            return trace()
        arguments = jax.tree.structure(self.traced), tuple(self.types), self.statics
        return self.traces.get((name, arguments, self.device, jax.sharding.get_abstract_mesh()), trace)

    def updated(self, grads: Any, loss: Any) -> tuple[Any, Any, jax.Array | None]:
        """Returns the new parameters and state, and the flags that say what was not finite."""
        return updated(self.options, self.params, self.state, grads, loss, self.optimizer_keywords)


def _check_static_argnums(options: Options, given: int) -> None:
    """A static argument may be left out only if `loss_fn` has a default for it."""
    most = given
    with contextlib.suppress(TypeError, ValueError):  # not every callable has a signature
        parameters = inspect.signature(options.loss_fn).parameters.values()
        kinds = [parameter.kind for parameter in parameters]
        most = max(given, sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds) - 1)
    if max(options.static_argnums) > most:
        raise ValueError(
            f"static_argnums has {max(options.static_argnums)}, but loss_fn takes {most} arguments after params. "
            "Pass their positions, counting from 1."
        )


def checked_loss(output: Any, has_aux: bool) -> jax.Array:
    is_pair = isinstance(output, tuple | list) and len(output) == 2
    if is_pair != has_aux:
        got, remedy = ("a pair", "Pass has_aux=True.") if is_pair else ("no pair", "Return (loss, aux).")
        raise TypeError(f"has_aux is {has_aux}, but loss_fn returns {got}. {remedy}")
    value = output[0] if has_aux else output
    if not jax.tree_util.all_leaves([value]) or jnp.ndim(value):
        raise TypeError(f"loss_fn must return one number, got {jax.tree.map(jnp.shape, value)}. Return its mean, say.")
    return jnp.asarray(value)

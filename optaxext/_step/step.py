"""The object that `train_step` returns."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from optaxext._advice.mistakes import SetupWarning
from optaxext._plan.measures import Measures
from optaxext._step.advice import checked_setup, explained, outcome_warnings
from optaxext._step.arguments import refuse_deleted, unshared, without_statics
from optaxext._step.devices import first_device, free_bytes
from optaxext._step.estimates import argument_bytes
from optaxext._step.holders import largest_arrays
from optaxext._step.options import Options, Share
from optaxext._step.pipeline import Outcome, run_step
from optaxext._step.planner import Plan, Planner
from optaxext._step.skipped import SkippedSteps
from optaxext._step.tracing import Call, Traces
from optaxext._step.whole_step import shard_bytes, shard_shape, sharding_of
from optaxext._tree.sizes import size_text

# By default XLA:CPU starts all that it can side by side, and so holds the temporaries of several tile loops at once.
_IN_ORDER = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


class MemoryLimitError(ValueError):
    """No plan fits the step's `memory_limit`. Nothing has been donated.

    ```python
    import jax.numpy as jnp, optax, optaxext as ox

    def loss_fn(kernel, x):
        return jnp.mean((x @ kernel) ** 2)

    kernel, x, tx = jnp.ones((64, 64)), jnp.ones((8, 64)), optax.sgd(0.1)
    try:
        ox.train_step(loss_fn, tx, memory_limit="1KiB")(kernel, tx.init(kernel), x)
    except ox.MemoryLimitError as error:
        step = ox.train_step(loss_fn, tx, memory_limit=error.least_bytes)
    kernel, state, loss = step(kernel, tx.init(kernel), x)
    ```

    Args:
        message: What holds the memory, and the remedies.
        least_bytes: The least peak, or a function that finds it.
    """

    def __init__(self, message: str, least_bytes: int | Callable[[], float]) -> None:
        super().__init__(message)
        self._least_bytes = least_bytes

    @property
    def least_bytes(self) -> int:
        """The least `memory_limit` that is met. If the arguments alone exceed the limit, reading this compiles."""
        if callable(self._least_bytes):
            self._least_bytes = int(self._least_bytes())
        return self._least_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.least_bytes)


class TrainStep:
    """Chooses a jitted function for each kind of call, and is that `jit` in all else.

    It stands outside the jit, where the arguments still have values and shardings. A call runs a function with a
    further result, which says whether the step was skipped. `lower` and `trace` give the one without.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self._planner = Planner()
        self._jits = functools.cache(functools.partial(_jitted, options, self._planner.traces))
        self._plans: dict[Hashable, Plan] = {}
        self._is_reviewed = False
        self._skipped = SkippedSteps()

    def __call__(self, params: Any, state: Any, /, *args: Any, **keywords: Any) -> Any:
        call, is_first = self.call_on(params, state, args, keywords), not self._is_reviewed
        donated, args, keywords = (call.params, call.state), tuple(call.args), dict(call.keywords)
        if is_first:
            refuse_deleted({"params": params, "state": state, "args": args})
            donated = unshared(donated, [args, keywords]) if self.options.donate else donated
        jitted = self._ready(call)
        # Before the call, so that a warning that is raised as an error loses no weights.
        _warn(self._skipped.warnings(lambda: list(call.leaf_positions)), RuntimeWarning, stacklevel=3)
        try:
            results, flags = jitted(*donated, *args, **keywords)
        except (RuntimeError, ValueError):  # XLA refuses before it donates, and to look first would slow every call
            refuse_deleted({"params": params, "state": state, "args": args})
            if not self.options.donate or (copied := unshared(donated, [args, keywords])) is donated:
                raise
            results, flags = jitted(*copied, *args, **keywords)
        if flags is not None and not isinstance(flags, jax.core.Tracer):
            self._skipped.add(flags)
        return results if call.params is params else (without_statics(results[0]), *results[1:])

    def trace(self, params: Any, state: Any, /, *args: Any, **keywords: Any) -> Any:
        call = self.call_on(params, state, args, keywords)
        return _trace(self._ready(call, with_flags=False), call)

    def lower(self, params: Any, state: Any, /, *args: Any, **keywords: Any) -> Any:
        call = self.call_on(params, state, args, keywords)
        return _trace(self._ready(call, with_flags=False), call).lower()

    def eval_shape(self, params: Any, state: Any, /, *args: Any, **keywords: Any) -> Any:
        call = self.call_on(params, state, args, keywords)
        return self._jitted(Measures(), call, False).eval_shape(call.params, state, *call.args, **call.keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_jits")(Measures(), False, first_device(()), True), name)

    def described(self, params: Any, state: Any, /, *args: Any, **keywords: Any) -> tuple[Call, Plan | None, Any]:
        """Returns the call, its plan whether or not that fits, and the step's trace under that plan."""
        call = self.call_on(params, state, args, keywords)
        traced = _trace(self._ready(call, must_fit=False), call)
        return call.routed(), self._plan(call), traced

    def limit_bytes(self, *arguments: Any) -> float:
        """Infinity without a limit."""
        limit = self.options.memory_limit
        if isinstance(limit, Share):
            return int(limit.fraction * free_bytes(jax.tree.leaves(arguments)))
        return limit or math.inf

    def least_bytes(self, params: Any, state: Any, /, *args: Any) -> float:
        """The peak that a refusal names. Any limit from there up is kept."""
        return self._least_bytes(self.call_on(params, state, args, {}))

    def _least_bytes(self, call: Call) -> float:
        refusing = TrainStep(dataclasses.replace(self.options, memory_limit=1))
        plan = refusing._plan(dataclasses.replace(call, options=refusing.options))
        return plan.peak_bytes if plan else math.inf

    def call_on(self, params: Any, state: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Call:
        call = Call.of(self.options, params, state, args, keywords)
        return dataclasses.replace(call, device=first_device(jax.tree.leaves(call.params)))

    def _ready(self, call: Call, must_fit: bool = True, with_flags: bool = True) -> Any:
        """The jitted function for `call`, after the checks and warnings of a first call."""
        is_first = not self._is_reviewed
        if is_first:
            sentences, self._is_reviewed = checked_setup(call.routed()), True
            _warn(sentences)
        plan = self._plan(call, must_fit, with_flags)
        jitted = self._jitted(plan.measures if plan else Measures(), call, with_flags)
        if plan and must_fit and not plan.fits:
            raise MemoryLimitError(_refusal(call, plan, _trace(jitted, call).jaxpr), plan.peak_bytes)
        if is_first:
            _warn(outcome_warnings(call, Outcome.of(_trace(jitted, call).jaxpr)))
        return jitted

    def _jitted(self, measures: Measures, call: Call, with_flags: bool = True) -> Any:
        in_order = measures != Measures() and call.device.platform == "cpu" and _is_outermost()
        return self._jits(measures, in_order, call.device, with_flags)

    def _plan(self, call: Call, must_fit: bool = False, with_flags: bool = True) -> Plan | None:
        if self.options.memory_limit is None:
            return None
        leaves, structure = jax.tree.flatten(call.traced)
        kind = structure, call.statics, tuple(map(_signature, leaves)), call.device, _is_outermost()
        # Planning compiles the program that is asked for. A plan that fits with the flags serves without them too.
        key = kind, with_flags or (kind, True) in self._plans
        if key not in self._plans:
            traced = [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]
            _refuse_unknown_shardings(traced)
            abstract = call.routed().on([_abstract(leaf) if traced else leaf for leaf in leaves])
            can_compile = not traced or all(jax.typeof(leaf).sharding.mesh.empty for leaf in leaves)
            limit = int(self.limit_bytes(leaves))
            if must_fit and argument_bytes(abstract) > limit:
                raise MemoryLimitError(_early_refusal(abstract, limit), lambda: self._least_bytes(abstract))
            with jax.transfer_guard("allow"):  # tracing makes small constants, which are no part of the user's loop
                self._plans[key] = self._planner.plan(
                    abstract, limit, lambda own: _trace(self._jitted(own, call, with_flags), abstract), can_compile
                )
        return self._plans[key]


def _jitted(options: Options, traces: Traces, measures: Measures, in_order: bool, device: Any, with_flags: bool) -> Any:
    def train_step(params: Any, state: Any, /, *args: Any, **keywords: Any) -> Any:
        call = Call(options, params, state, args, keywords, device, traces=traces)
        results, flags = run_step(call.routed(), measures)
        return (results, flags) if with_flags else results

    shardings: Any = (options.out_shardings, None) if with_flags else options.out_shardings
    return jax.jit(
        train_step,
        donate_argnums=(0, 1) if options.donate else (),
        static_argnums=[at + 1 for at in options.static_argnums],
        compiler_options=_IN_ORDER if in_order else None,
        **({} if options.out_shardings is None else {"out_shardings": shardings}),
    )


def _refuse_unknown_shardings(tracers: Iterable[Any]) -> None:
    for mesh in {jax.typeof(tracer).sharding.mesh for tracer in tracers}:
        if any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
            raise ValueError(
                "This step has a memory_limit, but is called under another jit on a mesh with Auto axes, where nobody "
                "knows how its arguments are sharded. Call it directly, as params, state, loss = step(params, state, "
                "batch): it is jitted already, and takes out_shardings. Or make the mesh's axes Explicit."
            )


def _is_outermost() -> bool:
    """Only the outermost jit can take compiler options."""
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(current == get_opaque_trace_state())


def _trace(jitted: Any, call: Call) -> Any:
    return jitted.trace(call.params, call.state, *call.args, **call.keywords)


def _warn(sentences: Iterable[str], category: type[Warning] = SetupWarning, stacklevel: int = 4) -> None:
    for sentence in list(sentences):
        warnings.warn(sentence, category, stacklevel=stacklevel)


def _signature(leaf: Any) -> Hashable:
    kind = jax.typeof(leaf)
    return kind.shape, kind.dtype, kind.memory_space, shard_shape(kind, sharding_of(leaf))


def _abstract(leaf: Any) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(leaf)
    sharding = None if kind.sharding.mesh.empty else kind.sharding
    return jax.ShapeDtypeStruct(
        kind.shape,
        kind.dtype,
        sharding=sharding,
        weak_type=kind.weak_type,
        manual_axis_type=kind.manual_axis_type if sharding else None,
    )


def _early_refusal(call: Call, limit: int) -> str:
    return "\n".join(
        [
            f"memory_limit is {size_text(limit)}, but the arguments alone take {size_text(argument_bytes(call))}.",
            _stored_sizes(call),
            "Nothing was compiled. This error's least_bytes finds the least peak, and describe_step lists the largest "
            "temporaries too.",
            _remedies(call),
        ]
    )


def _refusal(call: Call, plan: Plan, closed: Any) -> str:
    late = Outcome.of(closed).after_backward
    lines = [
        f"memory_limit is {size_text(plan.limit)}, but the least peak found is {size_text(plan.peak_bytes)} "
        f"({plan.peak_bytes:,} bytes).",
        _stored_sizes(call),
        "By our estimate, the largest temporaries are:",
        *(f"  {array}" for array in largest_arrays(closed, call)[:5]),
        *(f"{leaf} {explained(late[leaf], call)}" for leaf in list(late)[:1]),
        _remedies(call),
    ]
    return "\n".join(lines)


def _stored_sizes(call: Call) -> str:
    params, state = (sum(map(shard_bytes, jax.tree.leaves(tree))) for tree in (call.params, call.state))
    return f"The parameters take {size_text(params)} and the optimizer's state {size_text(state)}."


def _remedies(call: Call) -> str:
    text = (
        "Raise memory_limit, or use a smaller batch, bfloat16 weights, an optimizer with less state, or more devices."
    )
    return text if call.options.donate else f"{text} With donate=False the parameters and the state exist twice."

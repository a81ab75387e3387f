"""The object that `train_step` returns."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from optaxext._advice.mistakes import SetupWarning
from optaxext._plan.measures import Measures
from optaxext._step.advice import checked_setup, outcome_warnings
from optaxext._step.arguments import refuse_deleted, unshared, without_statics
from optaxext._step.devices import first_device, free_bytes
from optaxext._step.estimates import argument_bytes
from optaxext._step.options import Options, Share
from optaxext._step.pipeline import Outcome, run_step
from optaxext._step.planner import Plan, Planner
from optaxext._step.refusal import arguments_too_large, no_plan_fits
from optaxext._step.skipped import SkippedSteps
from optaxext._step.tracing import Call, Traces
from optaxext._step.whole_step import shard_shape, sharding_of

# By default XLA:CPU starts all that it can side by side, and so holds the temporaries of several tile loops at once.
_IN_ORDER = ("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED")
_WITHOUT_TRITON = ("xla_gpu_enable_triton_gemm", False)


class TrainStep:
    """Checks and plans each new kind of call, and runs the jitted step for that plan, whose methods it has too.

    It stands outside the jit, where the arguments still have values and shardings. The program that a call runs has a
    further result, the flags, which say whether the step was skipped. `lower` and `trace` give a program without it.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self._planner = Planner()
        self._jits = functools.cache(functools.partial(_jitted, options, self._planner.traces))
        self._plans: dict[Hashable, Plan] = {}
        self.devices_without_triton: set[Any] = set()  # absent cards, on which cuBLAS must do all products
        self._is_reviewed = False
        self._skipped = SkippedSteps()

    def __call__(self, params: Any, state: Any, /, *args: Any, **keywords: Any) -> Any:
        call = self.call_on(params, state, args, keywords)
        donated, args, keywords = (call.params, call.state), tuple(call.args), dict(call.keywords)
        if not self._is_reviewed:
            refuse_deleted({"params": params, "state": state, "args": args})
            if self.options.donate:
                donated = unshared(donated, [args, keywords])
        jitted = self._ready(call)
        # Before the call, so that a warning that is raised as an error loses no weights.
        _warn(self._skipped.warnings(lambda: list(call.leaf_positions)), RuntimeWarning, stacklevel=3)
        try:
            results, flags = jitted(*donated, *args, **keywords)
        except (RuntimeError, ValueError):
            # An argument may be deleted, or share its memory with another. XLA refuses those before it donates
            # anything, and to look for them first would slow every call.
            refuse_deleted({"params": params, "state": state, "args": args})
            copied = unshared(donated, [args, keywords]) if self.options.donate else donated
            if copied is donated:
                raise
            results, flags = jitted(*copied, *args, **keywords)
        if flags is not None and not isinstance(flags, jax.core.Tracer):
            self._skipped.add(flags)
        if call.params is params:
            return results
        new_params, new_state, output = results
        return without_statics(new_params), new_state, output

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
        jits = object.__getattribute__(self, "_jits")  # `copy` looks for attributes before `__init__` has set any
        return getattr(jits(Measures(), None, first_device(()), True), name)

    def described(self, params: Any, state: Any, /, *args: Any, **keywords: Any) -> tuple[Call, Plan | None, Any]:
        """Returns the call, its plan whether or not that fits, and the step's trace under that plan."""
        call = self.call_on(params, state, args, keywords)
        traced = _trace(self._ready(call, must_fit=False), call)
        return call.routed(), self._plan(call), traced

    def limit_bytes(self, *arguments: Any) -> float:
        """Returns the limit in bytes on the devices of these arguments, or infinity if the step has none."""
        limit = self.options.memory_limit
        if isinstance(limit, Share):
            return int(limit.fraction * free_bytes(jax.tree.leaves(arguments)))
        return limit or math.inf

    def least_bytes(self, params: Any, state: Any, /, *args: Any) -> float:
        """Returns the least limit that a plan meets for these arguments, which is the one that a refusal names."""
        return self._least_bytes(self.call_on(params, state, args, {}))

    def _least_bytes(self, call: Call) -> float:
        refusing = TrainStep(dataclasses.replace(self.options, memory_limit=1))
        plan = refusing._plan(dataclasses.replace(call, options=refusing.options))
        return plan.peak_bytes if plan else math.inf

    def call_on(self, params: Any, state: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Call:
        call = Call.of(self.options, params, state, args, keywords)
        return dataclasses.replace(call, device=first_device(jax.tree.leaves(call.params)))

    def _ready(self, call: Call, must_fit: bool = True, with_flags: bool = True) -> Any:
        """Returns the jitted function for `call`. The first call also checks the set-up, and gives its warnings."""
        is_first = not self._is_reviewed
        if is_first:
            sentences = checked_setup(call.routed())
            self._is_reviewed = True
            _warn(sentences)
        plan = self._plan(call, must_fit, with_flags)
        jitted = self._jitted(plan.measures if plan else Measures(), call, with_flags)
        if plan and must_fit and not plan.fits:
            raise no_plan_fits(call, plan, _trace(jitted, call).jaxpr)
        if is_first:
            _warn(outcome_warnings(call, Outcome.of(_trace(jitted, call).jaxpr)))
        return jitted

    def _jitted(self, measures: Measures, call: Call, with_flags: bool = True) -> Any:
        setting: tuple[str, Any] | None = None
        if call.device in self.devices_without_triton:
            setting = _WITHOUT_TRITON
        elif measures != Measures() and call.device.platform == "cpu" and _is_outermost():
            setting = _IN_ORDER
        return self._jits(measures, setting, call.device, with_flags)

    def _plan(self, call: Call, must_fit: bool = False, with_flags: bool = True) -> Plan | None:
        if self.options.memory_limit is None:
            return None
        leaves, structure = jax.tree.flatten(call.traced)
        kind = structure, call.statics, tuple(map(_signature, leaves)), call.device, _is_outermost()
        # Planning compiles the program that is asked for. A plan that fits with the flags serves without them too.
        key = kind, with_flags or (kind, True) in self._plans
        if key not in self._plans:
            self._plans[key] = self._new_plan(call, must_fit, with_flags)
        return self._plans[key]

    def _new_plan(self, call: Call, must_fit: bool, with_flags: bool) -> Plan:
        leaves = jax.tree.leaves(call.traced)
        tracers = [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]
        _refuse_unknown_shardings(tracers)
        abstract, can_compile = call.routed(), True
        if tracers:  # under another transformation, a mesh has no devices to compile for
            abstract = abstract.on([_abstract(leaf) for leaf in leaves])
            can_compile = all(jax.typeof(leaf).sharding.mesh.empty for leaf in leaves)
        limit = int(self.limit_bytes(leaves))
        if must_fit and argument_bytes(abstract) > limit:
            raise arguments_too_large(abstract, limit, lambda: self._least_bytes(abstract))

        def trace(measures: Measures) -> Any:
            return _trace(self._jitted(measures, call, with_flags), abstract)

        with jax.transfer_guard("allow"):  # tracing makes small constants, which are no part of the user's loop
            return self._planner.plan(abstract, limit, trace, can_compile)


def _jitted(options: Options, traces: Traces, measures: Measures, setting: Any, device: Any, with_flags: bool) -> Any:
    """Jits the step under one plan. `setting` is the name and the value of a compiler option, or None."""

    def train_step(params: Any, state: Any, /, *args: Any, **keywords: Any) -> Any:
        call = Call(options, params, state, args, keywords, device, traces=traces)
        results, flags = run_step(call.routed(), measures)
        return (results, flags) if with_flags else results

    shardings: Any = (options.out_shardings, None) if with_flags else options.out_shardings
    return jax.jit(
        train_step,
        donate_argnums=(0, 1) if options.donate else (),
        static_argnums=[at + 1 for at in options.static_argnums],
        compiler_options=dict([setting]) if setting else None,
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
    """Says whether we are under no trace. Only the outermost jit can take compiler options."""
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(current == get_opaque_trace_state())


def _trace(jitted: Any, call: Call) -> Any:
    return jitted.trace(call.params, call.state, *call.args, **call.keywords)


def _warn(sentences: Iterable[str], category: type[Warning] = SetupWarning, stacklevel: int = 4) -> None:
    for sentence in list(sentences):
        warnings.warn(sentence, category, stacklevel=stacklevel)


def _signature(leaf: Any) -> Hashable:
    """Returns all that a plan depends on of one argument."""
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

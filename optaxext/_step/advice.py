"""What a step refuses, and what it warns of, when it first meets its arguments."""

import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from optaxext._advice.mistakes import review
from optaxext._roles.infer import read_model
from optaxext._step.arguments import trainable
from optaxext._step.pipeline import Outcome
from optaxext._step.reasons import Late, Reason
from optaxext._step.tracing import Call
from optaxext._step.update import optimized_key
from optaxext._tree.axes import InferredAxes, with_role
from optaxext._tree.paths import quote_paths
from optaxext._wrappers.loss_scale import has_loss_scale

_ADVICE_UNDER_A_LIMIT = {
    "Pass in_backward=True or a memory_limit to pay for a second backward pass. Or do without": (
        "This plan holds its gradient until then. To avoid that, do without"
    ),
    "the whole batch and a memory_limit": "the whole batch",
}


def checked_setup(call: Call) -> tuple[str, ...]:
    """Raises for a set-up that would train wrongly. Returns the warnings that need no trace of the whole step."""
    _refuse_nnx_state(call)
    options, state = call.options, call.options.nested_state(call.state)
    _refuse_float16_moments(state)
    key = optimized_key(options.tx, call.params, state)
    extra = {"value": jax.ShapeDtypeStruct((), jnp.float32)} if options.pass_value else {}
    try:
        params = trainable(call.params if key is None else call.params[key])
        found = review(options.tx, params, lambda: _read_model(call, key), extra | call.optimizer_keywords)
    except Exception:  # the step itself says what is wrong with its arguments
        return ()
    if found.mistakes:
        raise ValueError("\n".join(found.mistakes))
    return found.warnings


def _refuse_nnx_state(call: Call) -> None:
    """Refuses NNX variables such as BatchNorm's statistics and dropout's counters, whose changes would be lost."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return

    def is_variable(node: Any) -> bool:
        return isinstance(node, nnx.Variable)

    stateful = []
    for node in jax.tree.leaves(call.params, lambda node: isinstance(node, nnx.Module) or is_variable(node)):
        if isinstance(node, nnx.Module):
            stateful += jax.tree.leaves(nnx.state(node, nnx.Not(nnx.Param)), is_variable)
        elif isinstance(node, nnx.BatchStat | nnx.RngState) and not call.options.has_aux:  # aux may hold the new ones
            stateful.append(node)
    if kinds := sorted({type(node).__name__ for node in stateful if is_variable(node)}):
        raise ValueError(
            f"params has NNX variables that are no nnx.Param ({', '.join(kinds)}). This step would train them as "
            "weights and lose what the loss does to them, so that dropout would repeat one mask. Write "
            "optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param), step = ox.nnx.train_step(loss_fn) and "
            "loss = step(model, optimizer, batch)."
        )


def _refuse_float16_moments(state: Any) -> None:
    """Refuses second moments in float16, where the square of a gradient under 2e-4 is zero, as is Adam's `eps`."""
    for node in jax.tree.leaves(state, lambda node: "nu" in getattr(node, "_fields", ())):
        if any(jax.typeof(leaf).dtype == jnp.float16 for leaf in jax.tree.leaves(getattr(node, "nu", ()))):
            raise ValueError(
                f"{type(node).__name__} keeps its second moments in float16, where they underflow and the updates "
                "become infinite. Write tx = ox.clip_globally(tx, None), which keeps them in float32."
            )


def _read_model(call: Call, key: str | None) -> InferredAxes | None:
    """Infers the axes of the leaves that the loss leaves no doubt about. Their paths are those under `key`."""

    def loss(params: Any, traced: Any, keywords: Any) -> Any:
        args = [traced.get(at, arg) for at, arg in enumerate(call.args, 1)]
        return dataclasses.replace(call, args=args, keywords=keywords).output(params)

    traced = {at: arg for at, arg in enumerate(call.args, 1) if at not in call.options.static_argnums}
    try:
        readings, _ = read_model(loss, call.params, (traced, call.loss_keywords), {})
    except Exception:  # the step itself says what is wrong with the loss
        return None
    prefix, axes = "" if key is None else f"{key}/", {}
    for path, reading in readings.items():
        if not reading.doubt:
            axes[path.removeprefix(prefix)] = with_role(reading.axes, reading.role)
    return InferredAxes(axes)


def explained(reason: Reason, call: Call) -> str:
    """Puts the reason why a leaf steps late into words. A step that has a limit is not advised to get one."""
    text = str(reason)
    if reason is Late.GLOBAL_REDUCTION and has_loss_scale(call.options.users_state(call.state)):
        text += ' dynamic_loss_scale takes skip="layer".'
    if call.options.memory_limit is not None:
        for advice, replacement in _ADVICE_UNDER_A_LIMIT.items():
            text = text.replace(advice, replacement)
    return text


def outcome_warnings(call: Call, outcome: Outcome) -> Iterator[str]:
    """Warns of a failed rewrite, or of a step that holds most gradients at once although nobody asked for that."""
    if outcome.failure:
        yield outcome.failure
        return
    if call.options.in_backward is False or call.options.memory_limit is not None:
        return

    leaves, sizes = jax.tree.leaves(call.params), {}
    for path, at in call.leaf_positions.items():
        kind = jax.typeof(leaves[at])
        sizes[path] = kind.size * kind.dtype.itemsize
    late_bytes = sum(sizes[path] for path in outcome.after_backward)
    early_bytes = sum(sizes[path] for path in outcome.in_backward)
    if late_bytes <= early_bytes:
        return

    reasons = {path: explained(reason, call) for path, reason in outcome.after_backward.items()}
    largest, *others = sorted(reasons, key=lambda path: -sizes[path])
    alike = [path for path in others if reasons[path] == reasons[largest]]
    yield (
        f"{late_bytes / (late_bytes + early_bytes):.0%} of the weights step after the backward pass, so their "
        f"gradients are all held at once. {largest} {reasons[largest]}"
        + (f" The same holds for {quote_paths(alike)}." if alike else "")
        + " If the memory does not matter, pass in_backward=False."
    )

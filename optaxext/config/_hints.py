"""What to say of a key or name that we do not know: a spelling, our word for it, or the preset that takes it."""

import difflib
import inspect
import re
from collections.abc import Collection

from optaxext import presets
from optaxext._optimizers.adafactor import adafactor

# The keys of other libraries' recipes, and where the same setting goes here.
_OUR_WORDS = {
    "lr|learning_rate": "learning_rate (or lr)",
    "type|_target_": "name",
    "optim|frozen": "optimizer",
    "params": "select",
    "(lr_)?scheduler(_type)?": "schedule",
    "max_grad_norm|grad(ient)?_clip(ping|_val)?": "clip_norm",
    "gradient_accumulation_steps|accumulate_grad_batches|update_freq": "accumulate",
    "(adam_)?betas": "optimizer.b1 (or momentum, or beta1) and optimizer.b2",
    "(adam_)?beta1": "optimizer.b1 (or momentum)",
    "(adam_)?beta2": "optimizer.b2",
    "(adam_)?eps(ilon)?": "optimizer.eps",
    "eps2": "optimizer.min_parameter_scale",
    "scale_parameter": "optimizer.multiply_by_parameter_scale",
    "clip_threshold": "optimizer.clipping_threshold",
    "weight_decay": "optimizer.weight_decay",
    "warmup_ratio": "schedule.warmup_fraction",
    "(num_)?warmup_(steps|updates)": "schedule.warmup_steps",
    "(total|max|num_training)_steps|max_update": "schedule.total_steps",
}


def spelling(written: str, known: Collection[str], cutoff: float = 0.6) -> str:
    """A sentence with the nearest valid spelling, and a space after it; empty if nothing is near."""
    close = difflib.get_close_matches(written.lower()[:100], known, n=1, cutoff=cutoff)
    return f"Did you mean {close[0]!r}? " if close else ""


def hint_for_name(written: str, known: Collection[str]) -> str:
    """A slip of the pen, or else the name inside one such as adamw_torch or torch.optim.AdamW."""
    last = written.rpartition(".")[2]
    inside = next((f"Did you mean {word!r}? " for word in last.lower().split("_") if word in known), "")
    return spelling(written, known, 0.85) or spelling(last, known, 0.85) or inside or spelling(last, known)


def hint_for_key(key: str, known: Collection[str]) -> str:
    """`key` is in lower case, with underscores."""
    ours = next((words for theirs, words in _OUR_WORDS.items() if re.fullmatch(theirs, key)), "")
    names = re.findall(r"\b\w+\b(?!\.)", ours)
    takers = " or ".join(f"presets.{name}" for name in presets.__all__ if _takes(getattr(presets, name), key))
    is_foreign = takers and key not in ("lr", "schedule") and not _takes(adafactor, key)
    preset = f"The optimizer {takers} takes {key}. " if is_foreign else ""
    if here := [repr(name) for name in names if name in known]:
        return f"Did you mean {' and '.join(here)}? {preset}"
    if ours and (key not in names or "optimizer" in known):
        return f"Our name for it is {ours}. {preset}"
    return spelling(key, known, 0.8 if preset else 0.6) + preset


def _takes(factory: object, key: str) -> bool:
    return callable(factory) and key in inspect.signature(factory).parameters

"""The contenders. This loads neither JAX nor PyTorch."""

from typing import NamedTuple


class Contender(NamedTuple):
    framework: str
    optimizer: str = "adafactor"
    clip: str = "global"
    limit: str | None = None
    lora_rank: int | None = None


UNCLIPPED, CLIPPED = "optaxext, no clip, 900 MiB", "optaxext, 1.5 GiB"
TIGHT, LORA = "optaxext, 1 GiB", "optaxext, LoRA, 1 GiB"
ADAMW, EXPERT, TORCH = "Optax AdamW", "Optax Adafactor", "PyTorch Adafactor"

CONTENDERS = {
    UNCLIPPED: Contender("optaxext", clip="none", limit="900MiB"),
    CLIPPED: Contender("optaxext", limit="1.5GiB"),
    TIGHT: Contender("optaxext", limit="1GiB"),
    LORA: Contender("optaxext", limit="1GiB", lora_rank=16),
    ADAMW: Contender("optax", "adamw"),
    EXPERT: Contender("optax"),
    TORCH: Contender("torch"),
}
CHUNK = 256  # tokens whose logits exist at once in a peer's chunked loss

# glibc's settings, as environment variables. By default it keeps freed blocks of up to 32 MiB, and unmaps larger ones.
MALLOC = {
    "default": {},
    "keep": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_ARENA_MAX": "1"},
    "return": {"MALLOC_MMAP_THRESHOLD_": str(2**20)},
}

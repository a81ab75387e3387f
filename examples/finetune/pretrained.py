"""A Llama's files as Transformers keeps them: read from the Hugging Face hub or a folder, and written to a folder."""

import dataclasses
import functools
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16, in which most weights are stored.
import numpy as np
from huggingface_hub.errors import EntryNotFoundError, HFValidationError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# What `llama.py` computes. A model that asks for anything else would load, and be silently wrong.
_ARCHITECTURE = {"model_type": "llama", "hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
# What Transformers reads beside the weights. A model has some of these.
_COMPANIONS = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)


@dataclasses.dataclass(frozen=True)
class Config:
    """The settings of a model that its weights' shapes do not tell."""

    head_width: int
    rope_theta: float
    norm_eps: float


class Pretrained:
    """`name` is a model on the hub, or a folder that Transformers saved. Weights are fetched when first needed."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.settings = settings = json.loads(self.file("config.json").read_bytes())
        rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
        found = _ARCHITECTURE | settings | {"rope_type": rope.get("rope_type", rope.get("type", "default"))}
        for key, wanted in (_ARCHITECTURE | {"rope_type": "default"}).items():
            if found[key] != wanted:
                raise ValueError(
                    f"{name} has {key}={found[key]!r}, and this example's model has {wanted!r}. "
                    f"Pass a plain Llama, such as {DEFAULT_MODEL}."
                )
        self.config = Config(
            head_width=settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"],
            rope_theta=float(rope.get("rope_theta") or settings.get("rope_theta", 1e4)),
            norm_eps=settings.get("rms_norm_eps", 1e-6),
        )

    def shapes(self, describe: Callable[[tuple[int, ...]], Any]) -> dict[str, Any]:
        """The tree of `params`, with `describe(shape)` for each leaf."""
        return self._tree(lambda names, shape: describe(shape))

    def params(self, place: Callable[[np.ndarray], Any]) -> dict[str, Any]:
        """The float32 weights. Each is given to `place` before the next is read, so that they never exist twice."""

        def read(names: list[str], shape: tuple[int, ...]) -> Any:
            stack = np.empty(shape, np.float32)
            for name, part in zip(names, stack.reshape(len(names), -1), strict=True):
                part[...] = self.tensor(name).ravel()
            return place(stack)

        return self._tree(read)

    def tensor(self, name: str) -> np.ndarray:
        """Reads one tensor. The file is opened for each, since mapped pages count as the process's memory."""
        with safe_open(self._index[name][0], "numpy") as stored:
            return stored.get_tensor(name)

    def export(self, params: dict[str, Any], folder: Path) -> None:
        """Writes this model with other weights. They stay in float32, since bfloat16 would round small updates away."""
        tensors = {}
        for module, names in self._modules().items():
            if module in params["layers"]:
                tensors |= dict(zip(names, np.asarray(params["layers"][module]), strict=True))
            else:
                tensors[names[0]] = np.asarray(params[module])
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        for name in _COMPANIONS:
            if file := self.find(name):
                shutil.copyfile(file, folder / name)
        settings = self.settings | {"dtype": "float32", "torch_dtype": "float32"}
        (folder / "config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")

    def _tree(self, leaf: Callable[[list[str], tuple[int, ...]], Any]) -> dict[str, Any]:
        tree: dict[str, Any] = {"layers": {}}
        for module, names in self._modules().items():
            _, shape = self._index[names[0]]
            if ".layers." in names[0]:
                tree["layers"][module] = leaf(names, (len(names), *shape))
            else:
                tree[module] = leaf(names, shape)
        return tree

    def _modules(self) -> dict[str, list[str]]:
        """Maps each key of `params`, such as "q_proj", to its tensors' names: one for each layer, or one in all."""
        modules = {}
        for name in self._index:
            *_, module, kind = name.split(".")
            if kind != "weight" or (module == "lm_head" and self.settings.get("tie_word_embeddings")):
                continue
            if ".layers." not in name:
                modules[module] = [name]
            elif ".layers.0." in name:
                modules[module] = [name.replace(".0.", f".{at}.") for at in range(self.settings["num_hidden_layers"])]
        return modules

    @functools.cached_property
    def _index(self) -> dict[str, tuple[Path, tuple[int, ...]]]:
        """Each tensor's file and shape."""
        names = ["model.safetensors"]
        if not self.find(names[0]) and (shards := self.find("model.safetensors.index.json")):
            names = sorted(set(json.loads(shards.read_bytes())["weight_map"].values()))
        index = {}
        for file in map(self.file, names):
            try:
                with safe_open(file, "numpy") as stored:
                    index |= {name: (file, tuple(stored.get_slice(name).get_shape())) for name in list(stored.keys())}
            except SafetensorError as error:
                raise ValueError(f"{file} is damaged ({error}). Download it again.") from None
        return index

    def find(self, name: str) -> Path | None:
        """Returns a file that a model need not have."""
        try:
            return self.file(name)
        except ValueError:
            return None

    def file(self, name: str) -> Path:
        if (folder := Path(self.name).expanduser()).is_dir():
            if not (folder / name).is_file():
                raise ValueError(f"The folder {self.name} has no {name}. Pass one that Transformers saved.")
            return folder / name
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name))
        except (OSError, EntryNotFoundError, HFValidationError) as error:
            raise ValueError(
                f"{self.name!r} is not a folder, and the Hugging Face hub did not give its {name} "
                f"({type(error).__name__}). Check the name and your connection. The default is {DEFAULT_MODEL}."
            ) from None

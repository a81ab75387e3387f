"""The fine-tune of Transformers' own GPT-2 in PyTorch, with gradient checkpointing and without dropout."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.optimization import Adafactor

from benchmarks.finetune import hub

OPTIMIZERS: dict[str, Callable[[Iterable[Any]], torch.optim.Optimizer]] = {
    "transformers.Adafactor": functools.partial(Adafactor, lr=1.0, scale_parameter=False, relative_step=False),
    "torch.optim.Adafactor, in backward": functools.partial(torch.optim.Adafactor, foreach=False),
}


class Trainer:
    """In backward, each parameter has an optimizer of its own, which a hook steps once the gradient is complete."""

    def __init__(self, model: str, name: str) -> None:
        no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        self._config = GPT2Config(**hub.config(model) | no_dropout | {"use_cache": False})
        self._weights, self._optimizer = hub.file(model, "model.safetensors"), OPTIMIZERS[name]
        self._in_backward = name.endswith("in backward")
        self._model: Any = None

    def start(self) -> None:
        if self._model is None:
            self._model = GPT2LMHeadModel(self._config).train()
            self._model.activation_checkpointing_enable()
            for weight in self._model.parameters() if self._in_backward else ():
                weight.register_post_accumulate_grad_hook(self._apply)
        for name, weight in self._model.named_parameters():
            weight.detach().copy_(torch.from_numpy(hub.tensor(self._weights, name)))
        if self._in_backward:
            self._optimizers = {weight: self._optimizer([weight]) for weight in self._model.parameters()}
        else:
            self._optimizers = {None: self._optimizer(self._model.parameters())}

    def step(self, batch: np.ndarray, rate: float) -> float:
        for optimizer in self._optimizers.values():
            optimizer.param_groups[0]["lr"] = rate
        loss = self._loss(batch)
        loss.backward()
        if not self._in_backward:
            self._apply(None)
        return loss.item()

    @torch.no_grad()
    def evaluate(self, batch: np.ndarray) -> float:
        return self._loss(batch).item()

    def _apply(self, weight: torch.Tensor | None) -> None:
        self._optimizers[weight].step()
        self._optimizers[weight].zero_grad()

    def _loss(self, batch: np.ndarray) -> torch.Tensor:
        tokens = torch.from_numpy(batch).long()
        logits = self._model(tokens[:, :-1]).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

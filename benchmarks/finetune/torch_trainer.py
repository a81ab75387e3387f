"""Transformers' own Llama, with its fused attention, activation checkpointing, a chunked loss and its Adafactor."""

import ctypes
from collections.abc import Sequence

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.optimization import Adafactor

from benchmarks.finetune.contenders import CHUNK, Contender
from examples.finetune.data import Batch
from examples.finetune.pretrained import Pretrained


class Trainer:
    def __init__(self, model: Pretrained, contender: Contender, batch: Batch, rates: Sequence[float]) -> None:
        self._model = LlamaForCausalLM(LlamaConfig(**model.settings | {"use_cache": False})).float().train()
        self._model.activation_checkpointing_enable()
        # Not by `from_pretrained`, whose mapped file would count as the process's memory.
        for name, weight in self._model.named_parameters():
            weight.detach().copy_(torch.from_numpy(model.tensor(name).astype(np.float32)))
        self._optimizer = Adafactor(self._model.parameters(), lr=1.0, scale_parameter=False, relative_step=False)
        self._rates = iter(rates)
        ctypes.CDLL(None).malloc_trim(0)  # as the others do

    def step(self, batch: Batch) -> float:
        self._optimizer.param_groups[0]["lr"] = next(self._rates)
        loss = self._loss(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.item()

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> float:
        return self._loss(batch).item()

    def _loss(self, batch: Batch) -> torch.Tensor:
        def summed(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.cross_entropy(self._model.lm_head(hidden), labels, reduction="sum")

        tokens = torch.from_numpy(batch.tokens).long()
        hidden, labels = self._model.model(tokens[:, :-1]).last_hidden_state.flatten(0, 1), tokens[:, 1:].flatten()
        chunks = zip(hidden.split(CHUNK), labels.split(CHUNK), strict=True)
        return sum(checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks) / len(labels)

"""Greedy decoding. Each token runs the model on the whole text, which is simple and serves for one short answer."""

import functools
from typing import Any

import jax
import numpy as np

from examples.finetune import llama
from examples.finetune.chat import Chat
from examples.finetune.pretrained import Config


def answer(params: Any, config: Config, chat: Chat, prompt: str, most_tokens: int) -> str:
    given = chat.encode_prompt(prompt)
    if not len(given):
        raise ValueError("--prompt is empty. Write the text that the model should continue.")
    tokens, end = np.pad(given, (0, most_tokens)), len(given)  # one length, so that it compiles once
    while end < len(tokens):
        token = int(_next_token(params, tokens, end, config))
        if token in chat.end_tokens:
            break
        tokens[end] = token
        end += 1
    return chat.tokenizer.decode(tokens[len(given) : end].tolist())


@functools.partial(jax.jit, static_argnames="config")
def _next_token(params: Any, tokens: jax.Array, end: int, config: Config) -> jax.Array:
    return llama.head(params, llama.features(params, tokens[None], config)[0, end - 1]).argmax()

"""A model's tokenizer and its chat template."""

import datetime
import json
from typing import Any

import jinja2
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from examples.finetune.pretrained import Pretrained

ROLES = ("system", "user", "assistant")


class Chat:
    """Turns texts and conversations into tokens. A conversation is first written out as Transformers would."""

    def __init__(self, model: Pretrained) -> None:
        self.tokenizer = Tokenizer.from_file(str(model.file("tokenizer.json")))
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.end_tokens = np.ravel(model.settings.get("eos_token_id", [])).astype(np.int32)
        settings_file, template_file = model.find("tokenizer_config.json"), model.find("chat_template.jinja")
        settings = json.loads(settings_file.read_bytes()) if settings_file else {}
        source = template_file.read_text(encoding="utf-8") if template_file else settings.get("chat_template")

        # A template is code that came with the model, hence the sandbox.
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        environment.globals |= {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
        for name in ("bos_token", "eos_token"):
            token = settings.get(name) or ""
            environment.globals[name] = token["content"] if isinstance(token, dict) else token
        self._template = environment.from_string(source) if isinstance(source, str) else None

    def encode(self, text: str) -> np.ndarray:
        return np.array(self.tokenizer.encode(text).ids, np.int32)

    def encode_prompt(self, prompt: str) -> np.ndarray:
        """A chat model gets the prompt as a user's message, and any other as the start of a text."""
        if self._template is None:
            return self.encode(prompt)
        text = self._render([{"role": "user", "content": prompt}], asks_for_answer=True)
        return np.array(self.tokenizer.encode(text, add_special_tokens=False).ids, np.int32)

    def encode_conversation(self, messages: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the tokens, and which of them belong to an answer. An answer includes the token that ends it."""
        _check(messages)
        text = self._render(messages)
        in_answer = np.zeros(len(text), bool)
        for turn, message in enumerate(messages):
            if message["role"] == "assistant":
                before, after = self._render(messages[:turn], asks_for_answer=True), self._render(messages[: turn + 1])
                if not (text.startswith(before) and text.startswith(after)):
                    raise ValueError("the model's chat template rewrites earlier turns. Give one answer on each line.")
                in_answer[len(before) : len(after)] = True
        encoded = self.tokenizer.encode(text, add_special_tokens=False)
        # A tokenizer may report no characters for a token that is only spaces.
        is_learned = [in_answer[max(end - 1, 0)] for _, end in encoded.offsets]
        return np.array(encoded.ids, np.int32), np.array(is_learned)

    def _render(self, messages: list[Any], asks_for_answer: bool = False) -> str:
        if self._template is None:
            raise ValueError("the model has no chat template. Pass an instruction-tuned --model, or plain text.")
        try:
            return self._template.render(messages=messages, add_generation_prompt=asks_for_answer)
        except jinja2.TemplateError as error:
            raise ValueError(f"the model's chat template refuses the conversation: {error}") from None


def _check(messages: list[Any]) -> None:
    for number, message in enumerate(messages, 1):
        if not (isinstance(message, dict) and message.get("role") in ROLES and isinstance(message.get("content"), str)):
            raise ValueError(f'message {number} needs a "content" that is text, and one of the roles {ROLES}.')
        message["content"].encode()  # JSON can hold half of a surrogate pair, which is no text
    roles = [message["role"] for message in messages]
    if "assistant" not in roles or roles[0] == "assistant":
        raise ValueError('a conversation needs a prompt, and after it an "assistant" message to learn.')


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)

import json
from pathlib import Path

import pytest

from examples.finetune import __main__ as command
from tests.data.record_llama import write_llama

TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.fixture
def model(tmp_path):
    """A tiny Llama with a token for each byte. "~" ends a turn, and is token 93."""
    write_llama(tmp_path, "tied")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "~"}))
    config = Path(tmp_path, "config.json")
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"eos_token_id": 93}))
    return str(tmp_path)


@pytest.fixture
def run(model, tmp_path, capsys):
    book = tmp_path / "book.txt"
    book.write_text("The café opens at nine, and closes when the cake runs out.\n" * 60, encoding="utf-8")

    def run(*options):
        status = command.main(["--model", model, "--text", str(book), "--length", "256", *map(str, options)])
        return status, *capsys.readouterr()

    return run

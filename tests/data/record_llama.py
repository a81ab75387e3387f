"""Records Transformers' logits of two tiny Llamas: python -m tests.data.record_llama"""

import json
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

RECORDED = Path(__file__).with_name("llama_logits.json")
TOKENS = np.random.default_rng(1).integers(256, size=(2, 24))
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
KINDS = {
    "tied": {"tie_word_embeddings": True, "rope_theta": 50, "rms_norm_eps": 1e-2},
    "untied, in shards": {"tie_word_embeddings": False, "rope_parameters": {"rope_type": "default", "rope_theta": 20}},
}


def write_llama(folder, kind):
    """As Transformers would save it, in bfloat16, with a token for each byte."""
    config = {"model_type": "llama", "num_hidden_layers": 3, "vocab_size": 256, **SIZES, **KINDS[kind]}
    layer = {f"self_attn.{name}_proj": (rows, 32) for name, rows in {"q": 32, "k": 16, "v": 16, "o": 32}.items()}
    layer |= {"mlp.gate_proj": (48, 32), "mlp.up_proj": (48, 32), "mlp.down_proj": (32, 48)}
    layer |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    shapes = {"model.embed_tokens": (256, 32), "model.norm": (32,)} | ({} if kind == "tied" else {"lm_head": (256, 32)})
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(3) for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    weights = {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.2, shape).astype(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
    }
    files = {
        name: "model.safetensors" if kind == "tied" else f"{at % 2}.safetensors" for at, name in enumerate(weights)
    }
    for file in set(files.values()):
        save_file({name: weights[name] for name in weights if files[name] == file}, folder / file)
    if kind != "tied":
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


def main():
    import torch
    import transformers

    recorded = {"transformers": transformers.__version__}
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            model = transformers.AutoModelForCausalLM.from_pretrained(write_llama(Path(folder), kind), dtype="float32")
            tokens = torch.from_numpy(TOKENS)
            output = model(tokens, labels=tokens)
        recorded[kind] = {"logits": output.logits[..., ::64].double().round(decimals=6).tolist()}
        recorded[kind]["loss"] = output.loss.item()
    RECORDED.write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main()

"""Fine-tunes of pretrained GPT-2 models in Flax, beside the same ones in PyTorch."""

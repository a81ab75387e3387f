"""A fine-tune of the pretrained distilgpt2 in Flax, beside the same one in PyTorch."""

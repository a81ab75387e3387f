"""A fine-tune of a pretrained language model under a memory limit: python -m examples.finetune"""

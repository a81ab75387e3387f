learning_rate: 0.001
schedule:
  name: cooldown
  total_steps: 100
  steps: 10
  target:
    name: inverse_sqrt
    warmup_steps: 2
optimizer:
- name: clip_by_global_norm
  max_norm: 1.0
- name: fuse
  inner:
    name: adamw
    weight_decay: 0.1
    mask: "**/kernel"

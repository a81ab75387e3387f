learning_rate: 0.01
optimizer:
  name: adafactor
  weight_decay: 0.01
schedule:
  name: warmup_polynomial
  warmup_steps: 2
  total_steps: 1000
clip_norm: 1.0
groups:
  encoder:
    select: encoder/**
    optimizer: frozen
  embed:
    select: '**/embedding'
    optimizer: adam
    learning_rate: 0.001
  default: {}
accumulate: 2

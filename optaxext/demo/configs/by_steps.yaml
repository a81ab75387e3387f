# A schedule that counts optimizer steps: 2,000 micro-batches close about 220 windows.
learning_rate: 6e-2
optimizer: adafactor
schedule: {name: warmup_polynomial, warmup_steps: 10, total_steps: 220}
clip_norm: 1.0
groups:
  embed: {select: "**/embedding", optimizer: adam, learning_rate: 3e-2}
  default: {}
accumulate: {name: gradient_direction, max_batches: 10, on_nonfinite: restart}

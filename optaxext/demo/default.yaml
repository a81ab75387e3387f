# The demo's optimizer. The schedule counts micro-batches, and the demo sets its total_steps to --steps.
learning_rate: 2e-2
optimizer: adafactor
schedule: {name: warmup_polynomial, warmup_steps: 20, total_steps: 2000}
clock: batch
window_power: 0.5
clip_norm: 1.0
groups:
  embed: {select: "**/embedding", optimizer: adam, learning_rate: 1e-2}
  default: {}
accumulate: {name: angle_threshold, degrees: 25, max_batches: 16, on_nonfinite: restart}

# Pre-training from scratch: Adafactor on the matrices, Adam on the embeddings and vectors, a warmup and a linear decay.
# Set total_steps to the optimizer steps of your run. With `accumulate`, those are closed windows, not micro-batches.
optimizer: {name: adafactor, weight_decay: 0.01}
learning_rate: 4e-2
schedule: {name: warmup_polynomial, warmup_steps: 30, total_steps: 500}
clip_norm: 1.0

groups:  # the first match wins
  embed: {select: "**/embedding", optimizer: adam, learning_rate: 2e-2}
  vectors: {select: ["**/bias", "**/scale"], optimizer: adam, learning_rate: 3e-3}
  default: {}

skip_spikes: true
accumulate: 4  # or an adaptive rule: {name: gradient_direction, max_batches: 10}

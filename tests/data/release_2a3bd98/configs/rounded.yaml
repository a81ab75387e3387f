learning_rate: 0.01
stochastic_rounding: true
skip_spikes:
  window: 16
optimizer:
  name: adafactor
  momentum: 0.9
  clipping_threshold: null
  axes:
    min_size: 4

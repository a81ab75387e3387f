# The first release had none of these optimizers.
learning_rate: 1e-2
average_weights: {decay: 0.9}
groups:
  encoder: {select: "encoder/**", optimizer: sinkgd}
  default: {optimizer: normuon}

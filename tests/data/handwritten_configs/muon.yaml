# With no axes, Optax's Muon takes every matrix, the embedding too.
learning_rate: 1e-2
optimizer: muon

learning_rate: 0.001
optimizer: came

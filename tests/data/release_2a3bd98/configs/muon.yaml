learning_rate: 0.01
optimizer: muon

learning_rate: 0.01
average_weights:
  decay: 0.9
groups:
  encoder:
    select: "encoder/**"
    optimizer: sinkgd
  default:
    optimizer: normuon

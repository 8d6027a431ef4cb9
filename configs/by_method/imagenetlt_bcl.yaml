# @package _global_
method:
  classification_weight: 1.0
  contrastive_weight: 0.35
  view_transform: simclr
  temperature: 0.07
  hidden_size: 2048
  projection_size: 1024
model:
  head: cosine
optimizer:
  weight_decay: 5.0e-4
schedule:
  kind: cosine
  warmup: 0.0
trainer:
  epochs: 90
  batch_size: 256

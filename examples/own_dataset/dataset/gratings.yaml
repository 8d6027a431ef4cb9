dataset:
  _target_: gratings.Gratings
  imbalance_factor: 20
  noise: 0.2
# Optional. Without these, the recipe is that of dataset=folder, which fine-tunes a pretrained model.
model: resnet32
transform:
  size: 16
  pad: 1
optimizer:
  lr: 0.01
trainer:
  batch_size: 16

# The defaults of step-wise training from pretrained weights on a custom dataset.
# A key that an override or another YAML sets keeps that value.
model.head: normalized
method.head_init: probe
method.freeze_batch_norm: true
loss: bsce
augmentation: none
optimizer: adamw
optimizer.lr: 1.0e-4
optimizer.weight_decay: 0.05
optimizer.parameter_groups: [{pattern: model.backbone.*, lr_scale: 0.2}]
schedule: cosine
schedule.warmup: 0.1
trainer.epochs: 15
trainer.batch_size: 32

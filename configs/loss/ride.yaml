# @package _global_
defaults:
  - override /reweight: drw
loss:
  _target_: cmo_bench.losses.RIDE
  max_margin: 0.5
  scale: 30.0
  diversity: 0.45
  temperature_spread: 0.05
model:
  head: cosine
  scale: ${loss.scale}
  experts: 3
optimizer:
  nesterov: true

# @package _global_
loss:
  _target_: cmo_bench.losses.LDAM
  max_margin: ${recipe.ldam_max_margin}
  scale: 30.0
model:
  head: cosine
  scale: ${loss.scale}

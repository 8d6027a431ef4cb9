# @package _global_
loss:
  _target_: cmo_bench.losses.InfluenceBalanced
  start: 0.5
  alpha: 1000.0
  epsilon: 0.001
schedule:
  late_start: ${loss.start}
  late_factor: 0.01

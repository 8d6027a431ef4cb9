_target_: cmo_bench.losses.BalancedSoftmax

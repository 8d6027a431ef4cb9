_target_: cmo_bench.losses.Focal
gamma: 2.0

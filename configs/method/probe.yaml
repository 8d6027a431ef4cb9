_target_: cmo_bench.methods.Probe
head_type: auto
regularization: auto

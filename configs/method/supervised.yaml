_target_: cmo_bench.methods.Supervised

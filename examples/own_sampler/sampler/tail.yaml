_target_: tail_sampler.TailSampler
max_class_count: 20

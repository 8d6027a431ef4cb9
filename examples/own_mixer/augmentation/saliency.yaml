_target_: saliency_mix.SaliencyMix
max_area: 0.5

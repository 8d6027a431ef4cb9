_target_: tiny_net.TinyNet
norm: false
dropout: 0.0

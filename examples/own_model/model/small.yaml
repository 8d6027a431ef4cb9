_target_: small_net.SmallNet
width: 16

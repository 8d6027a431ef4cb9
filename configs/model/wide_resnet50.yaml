_target_: cmo_bench.models.large_resnet.LargeResNet
architecture: wide_resnet50_2
pretrained: ${recipe.pretrained}

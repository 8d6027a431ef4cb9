_target_: cmo_bench.models.large_resnet.LargeResNet
architecture: resnext50_32x4d
pretrained: ${recipe.pretrained}

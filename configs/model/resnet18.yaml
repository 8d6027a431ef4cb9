_target_: cmo_bench.models.large_resnet.LargeResNet
architecture: resnet18
pretrained: ${recipe.pretrained}

_target_: cmo_bench.models.large_resnet.LargeResNet
architecture: resnet50
pretrained: ${recipe.pretrained}

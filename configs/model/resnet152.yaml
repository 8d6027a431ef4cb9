_target_: cmo_bench.models.large_resnet.LargeResNet
architecture: resnet152
pretrained: ${recipe.pretrained}
weights: ${oc.select:recipe.resnet152_weights,null}

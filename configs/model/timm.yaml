_target_: cmo_bench.models.timm_backbone.TimmBackbone
name: resnet18.a1_in1k
pretrained: ${recipe.pretrained}

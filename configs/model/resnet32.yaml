_target_: cmo_bench.models.resnet32.ResNet32

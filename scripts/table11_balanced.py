"""Table 11: the CutMix paper's comparison, on balanced CIFAR-100 with the ResNet-32 recipe."""

from cmo_bench.paper_tables import ABLATION_LOSSES, run_table

SWEEPS = [f"dataset.imbalance_factor=1 {loss} augmentation=none,mixup,cutout,cutmix" for loss in ABLATION_LOSSES]

if __name__ == "__main__":
    run_table(__doc__, SWEEPS, baseline="augmentation=none")

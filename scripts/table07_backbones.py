"""Table 7: larger backbones on iNaturalist 2018."""

from cmo_bench.paper_tables import ABLATION_LOSSES, run_table

MODELS = "model=resnet50,wide_resnet50,resnet152"
SWEEPS = [f"dataset=inat2018 {MODELS} {loss} augmentation=none,cmo" for loss in ABLATION_LOSSES]

if __name__ == "__main__":
    run_table(__doc__, SWEEPS, baseline="augmentation=none", columns="model", seeds="0")

"""Table 9: which of the two images comes from the class-weighted sampler."""

from cmo_bench.paper_tables import ABLATION_LOSSES, run_table

SWEEPS = [f"{loss} augmentation=cmo_back,cmo_minor,cmo" for loss in ABLATION_LOSSES]

if __name__ == "__main__":
    run_table(__doc__, SWEEPS, baseline="augmentation=cmo")

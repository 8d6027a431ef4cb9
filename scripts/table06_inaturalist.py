"""Table 6: iNaturalist 2018, each loss with and without CMO, then cRT and LWS."""

from cmo_bench.paper_tables import DECOUPLED_STAGES, PAIRED_LOSSES, run_table

SWEEPS = [f"dataset=inat2018 {loss} augmentation=none,cmo" for loss in PAIRED_LOSSES]

if __name__ == "__main__":
    run_table(__doc__, SWEEPS, baseline="augmentation=none", seeds="0", second_stages=DECOUPLED_STAGES)

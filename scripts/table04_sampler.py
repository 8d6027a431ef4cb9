"""Table 4: the class-weighted sampler, by exponent and by effective number, at both levels."""

from cmo_bench.paper_tables import ABLATION_LOSSES, run_table

SAMPLERS = ("sampler.r=0.5,1,2", "sampler=effective_number")
SWEEPS = [f"{loss} sampler.level=image,class {sampler}" for loss in ABLATION_LOSSES for sampler in SAMPLERS]

if __name__ == "__main__":
    run_table(__doc__, SWEEPS, baseline="sampler=power,sampler.r=1", columns="sampler.level")

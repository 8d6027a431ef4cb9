import torch

from cmo_bench.launchers.interleaved import run_interleaved_tasks, yield_to_scheduler


def test_each_job_has_its_own_generator_state():
    samples = {0: [], 1: []}

    def create_task(seed):
        def sample_numbers():
            torch.manual_seed(seed)
            for _ in range(3):
                samples[seed].append(torch.rand(()).item())
                yield_to_scheduler()

        return sample_numbers

    initial_state = torch.get_rng_state()
    run_interleaved_tasks([create_task(0), create_task(1)], 2, torch.device("cpu"))
    assert torch.equal(torch.get_rng_state(), initial_state)
    for seed, actual in samples.items():
        assert actual == torch.rand(3, generator=torch.Generator().manual_seed(seed)).tolist()

"""This process's rank under torchrun, read from the environment without importing torch."""

import os


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def get_rank() -> int:
    return int(os.environ.get("RANK", 0)) if is_distributed_launch() else 0


def is_distributed_launch() -> bool:
    return get_world_size() > 1


def is_main_rank() -> bool:
    return get_rank() == 0

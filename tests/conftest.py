import gc

import pytest
from hypothesis import settings
from support import train_with_cli

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Exclude the imported libraries from garbage collection, which a sweep runs after every job."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def digits_run(tmp_path_factory):
    """The directory of a ResNet-32 trained on Digits-LT. Copy it before modifying it."""
    output_directory = tmp_path_factory.mktemp("digits_run")
    return train_with_cli(
        "dataset=digitslt", "trainer.epochs=12", "trainer.eval_every=6", "trainer.device=cpu", f"out={output_directory}"
    )

"""A seeded Optuna study in memory. Equal scores produce equal suggestions, so a search can be replayed."""

from collections.abc import Mapping

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from cmo_bench.config.overrides import Overrides
from cmo_bench.config.search_space import Choice, Dimension

RANDOM_TRIAL_COUNT = 8
# A duplicate suggestion is redrawn, by TPE at first and then at random.
MAX_TPE_DRAWS = 3
MAX_DRAWS = 500
# Below every accuracy. Optuna ignores a trial that is marked as failed, and would keep sampling near it.
PENALTY_SCORE = -1.0


class SettingsSampler:
    """Suggests distinct values of `dimensions` that maximize the reported score."""

    def __init__(self, dimensions: Mapping[str, Dimension]) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._dimensions = dimensions
        self._distributions = {key: _build_distribution(dimension) for key, dimension in dimensions.items()}
        self._tpe_sampler = optuna.samplers.TPESampler(
            seed=0, n_startup_trials=RANDOM_TRIAL_COUNT, multivariate=True, constant_liar=True
        )
        self._random_sampler = optuna.samplers.RandomSampler(seed=1)
        self._study = optuna.create_study(direction="maximize", sampler=self._tpe_sampler)
        self._trials: dict[str, optuna.Trial] = {}  # by the repr of the settings, which may hold lists

    def suggest_settings(self) -> Overrides | None:
        """Return new settings, or None if `MAX_DRAWS` consecutive samples are duplicates."""
        for draw_index in range(MAX_DRAWS):
            self._study.sampler = self._tpe_sampler if draw_index < MAX_TPE_DRAWS else self._random_sampler
            trial = self._study.ask(self._distributions)
            samples = trial.params
            settings = {key: dimension.decode_sample(samples[key]) for key, dimension in self._dimensions.items()}
            if self._trials.setdefault(repr(settings), trial) is trial:
                return settings
            self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
        return None

    def report_score(self, settings: Overrides, score: float | None) -> None:
        self._study.tell(self._trials[repr(settings)], PENALTY_SCORE if score is None else score)


def _build_distribution(dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension, Choice):
        indices = range(len(dimension.options))
        return IntDistribution(0, indices[-1]) if dimension.is_ordered else CategoricalDistribution(indices)
    if isinstance(dimension.low, int):
        return IntDistribution(dimension.low, int(dimension.high), log=dimension.is_logarithmic)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.is_logarithmic)

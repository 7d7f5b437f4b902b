"""Schedule one modem's link calls on threads or workers, and collect their tallies."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from e2e_keras.channels.metered import MeteredLink
from e2e_keras.core import seeds
from e2e_keras.errors import UserError
from e2e_keras.evaluation.bler.importance import BiasedLink
from e2e_keras.evaluation.bler.sampler import BLOCKS, ErrorSampler
from e2e_keras.evaluation.metric import MeasurementSpec
from e2e_keras.evaluation.monte_carlo import GROUP_COUNT, Accumulator, encode_snr, group_tallies
from e2e_keras.evaluation.results import Point
from e2e_keras.runtime.tiles import thread_pool
from e2e_keras.transceivers.base import Transceiver

FIRST_ROUND_BLOCKS = 4096  # on a built-in link; four times as many on others
BUILT_IN_CALL_SAMPLES = 2**17
MAX_CALL_BLOCKS = 4096  # on a link that is not built in
# An unseeded link gets about `TARGET_CALL_COUNT` calls, or calls of `MIN_CALL_BLOCKS`.
TARGET_CALL_COUNT, MIN_CALL_BLOCKS = 512, 512
MAX_TASK_CALLS = 64  # in one task of an executor, which amortises the transfer of the models
PLAIN_BLER_RANGE = (0.001, 0.03)  # of the threshold above which plain sampling is always used
IMPORTANCE_COST = 2  # time per block, relative to plain sampling

# glibc keeps twice the largest block yet freed, and returns the rest to the system. Without this
# allocation it faults the same pages back in, and `evaluate --blocks 20000000` takes 23% longer.
np.empty(2**24, np.uint8)


class BlerAccumulator(Accumulator):
    def __init__(self, modem: Transceiver, link: MeteredLink, spec: MeasurementSpec) -> None:
        self.modem, self.link, self.metered, self.spec = modem, link.link, link, spec
        self.tallies: list[NDArray] = []
        seed = seeds.derive_seed(spec.seed, "evaluation", encode_snr(spec.snr_db))
        self.sampler = ErrorSampler(modem, link, spec.snr_db, seed, spec.confidence, spec.observers)
        self.first_round_size = FIRST_ROUND_BLOCKS * (1 if self.link.statistics else 4)
        self.max_call_size = MAX_CALL_BLOCKS
        if self.link.statistics:
            self.max_call_size = max(BUILT_IN_CALL_SAMPLES // modem.length, 1)
        if self.link.seeded:  # its calls may run elsewhere, so `accumulate_calls` counts them
            self.sampler = replace(self.sampler, link=MeteredLink(self.link))
        else:
            call_size = max(spec.max_blocks // TARGET_CALL_COUNT, MIN_CALL_BLOCKS)
            self.max_call_size = min(call_size, MAX_CALL_BLOCKS)

    def choose_sampler(self) -> int:
        """Choose plain or importance sampling. Returns the blocks that the trials consumed."""
        spec = self.spec
        if spec.importance:
            self.sampler = self._create_biased_sampler()
        is_automatic = spec.importance is None and self.modem.codebook is not None
        if not is_automatic or spec.max_blocks < FIRST_ROUND_BLOCKS:
            return 0
        call = range(min(FIRST_ROUND_BLOCKS, spec.max_blocks // 8))
        seed = seeds.derive_seed(spec.seed, "trial", encode_snr(spec.snr_db))

        def run_trial(sampler: ErrorSampler) -> Point:
            return sampler.estimate_point(replace(sampler, seed=seed).score_calls([call]))

        plain, block_count = run_trial(self.sampler), len(call) + 2 * self.modem.context
        # At this BLER, plain counting reaches ±2·precision.
        countable_bler = (spec.precision or 1) ** -2 / spec.max_blocks
        if plain.bler <= np.clip(countable_bler, *PLAIN_BLER_RANGE):
            biased, block_count = self._create_biased_sampler(), 2 * block_count
            if run_trial(biased).precision * IMPORTANCE_COST**0.5 < min(plain.precision, 1):
                self.sampler = biased
        self.metered.count_blocks(block_count)
        return block_count

    def _create_biased_sampler(self) -> ErrorSampler:
        if self.link.statistics is None or self.modem.codebook is None:
            raise UserError("importance sampling needs a built-in link and a pair with a codebook")
        biased = BiasedLink(self.link.statistics, self.modem.codebook, self.spec.snr_db)
        return replace(self.sampler, confidence=False, biased=biased)

    def choose_call_size(self, start: int, stop: int) -> int:
        if self.link.statistics:
            return max((stop - start) // 2 + 1, FIRST_ROUND_BLOCKS)
        return stop // GROUP_COUNT  # many calls average out a state that is drawn once per call

    def create_order_rngs(self, calls: list[range]) -> Iterable[np.random.Generator]:
        return [seeds.create_generator(self.sampler.seed[0], "turns", calls[0].start)] * len(calls)

    def accumulate_calls(self, calls: list[range]) -> None:
        for rows in self._run_calls(calls):
            self.tallies.append(rows)
            if self.link.seeded:
                context_blocks = 2 * self.modem.context * len(rows)
                self.metered.count_blocks(int(rows[:, BLOCKS].sum()) + context_blocks)

    def _run_calls(self, calls: list[range]) -> Iterator[NDArray]:
        """The calls' tallies, in order."""
        if calls[0].start == 0:  # run locally, so that models load once and a bad link fails early
            yield self.sampler.score_calls(calls[:1])
            calls = calls[1:]
        is_stateless = self.modem.codebook is not None
        if is_stateless and self.spec.executor and calls:
            from e2e_keras.evaluation.bler.remote import create_remote_task

            step = int(np.clip(len(calls) // 8, 1, MAX_TASK_CALLS))
            tasks = [calls[start : start + step] for start in range(0, len(calls), step)]
            yield from self.spec.executor.map(create_remote_task(self.sampler), tasks)
        elif is_stateless and self.link.statistics:
            yield from thread_pool.map(self.sampler.score_calls, ([call] for call in calls))
        else:
            yield from (self.sampler.score_calls([call]) for call in calls)

    def estimate_point(self) -> Point:
        self.tallies = [group_tallies(np.concatenate(self.tallies))]
        return self.sampler.estimate_point(self.tallies[0])

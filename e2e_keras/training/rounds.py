"""The default trainer: the one loop over rounds, which runs the `Schedule` of any scheme."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from e2e_keras.channels.metered import LinkSpec
from e2e_keras.core.replay_buffer import ReplayBuffer
from e2e_keras.models.pair import ModemNetworks
from e2e_keras.runtime.xla import require_finite
from e2e_keras.training.collector import BlockCollector
from e2e_keras.training.context import Initialisation, TrainingContext
from e2e_keras.training.trainer import (
    CheckpointVersionError,
    Progress,
    State,
    Trainer,
    TrainingResult,
)

CHECKPOINT_VERSION = 3  # increase it whenever a schedule's state or rounds change
MAX_SYMBOL_COUNT = 2**24  # all received blocks stay in memory, so a larger budget is not spent

Record = dict[str, Any]  # JSON-serialisable
ArrayLists = dict[str, list[NDArray]]


class Round[Batch](NamedTuple):
    """The last two steps receive what `collect_blocks` returned, or None if nothing was sent."""

    budget_share: float  # of the training blocks, sent by the end of this round
    collect_blocks: Callable[[int], Batch]
    fit_surrogate: Callable[[Batch | None], None]
    update_networks: Callable[[Batch | None], None]
    duration: float  # relative, for the progress bar


class Schedule[Batch](ABC):
    """A scheme's rounds, and the models that they train."""

    context: TrainingContext
    collector: BlockCollector
    initialisation: Initialisation
    start_name: str  # the transmitter that training started from

    @property
    @abstractmethod
    def rounds(self) -> list[Round[Batch]]: ...

    @property
    @abstractmethod
    def training_budget(self) -> int:
        """The blocks that remain after the final test's share."""

    @property
    @abstractmethod
    def networks(self) -> ModemNetworks: ...

    @abstractmethod
    def adjust_block_count(self, block_count: int) -> int:
        """The blocks to send in a round that is due `block_count`, which may be negative."""

    @abstractmethod
    def check_noise(self) -> None:
        """Raise `LinkError` if the link repeats its noise."""

    @abstractmethod
    def run_final_test(self, last_batch: Batch | None) -> None:
        """Measure the finished networks with the rest of the budget."""

    @abstractmethod
    def get_state(self) -> tuple[Record, ArrayLists]: ...

    @abstractmethod
    def set_state(self, record: Record, arrays: ArrayLists) -> None: ...

    @abstractmethod
    def get_result(self) -> TrainingResult: ...


class RoundTrainer(Trainer):
    """Each round sends blocks, fits the surrogate to them, and updates the networks through it."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.metered_link = schedule, schedule.collector.sender.metered_link

    @property
    def is_finished(self) -> bool:
        return self.schedule.context.round_index >= len(self.schedule.rounds)

    @property
    def networks(self) -> ModemNetworks:
        return self.schedule.networks

    def run_round(self) -> Progress:
        schedule, context, rounds = self.schedule, self.schedule.context, self.schedule.rounds
        current, context.scalars = rounds[context.round_index], {}
        batch = self._collect_blocks(current)
        current.fit_surrogate(batch)
        current.update_networks(batch)
        require_finite(context.step, *schedule.networks.get_weights())
        context.round_index += 1
        if self.is_finished and not schedule.initialisation.is_fixed:  # the evaluation tests those
            schedule.run_final_test(batch)

        durations = [each.duration for each in rounds]
        fraction = sum(durations[: context.round_index]) / sum(durations)
        scalars = {name: float(value) for name, value in context.scalars.items()}
        return Progress(
            fraction, context.step, self.metered_link.blocks_sent, context.bler, scalars
        )

    def _collect_blocks[Batch](self, current: Round[Batch]) -> Batch | None:
        schedule = self.schedule
        is_first = schedule.context.round_index == 0
        if is_first and schedule.collector.load_archived_blocks():
            return None
        due_count = int(current.budget_share * schedule.training_budget)
        block_count = schedule.adjust_block_count(due_count - self.metered_link.blocks_sent)
        if is_first and not schedule.initialisation.is_fixed:  # the evaluation checks for those
            schedule.check_noise()
        return current.collect_blocks(block_count) if block_count else None

    def get_state(self) -> State:
        context, collector = self.schedule.context, self.schedule.collector
        schedule_record, arrays = self.schedule.get_state()
        arrays["experience"] = list(vars(collector.replay_buffer).values())
        record = {
            "version": CHECKPOINT_VERSION,
            "position": [context.round_index, context.step, context.bler],
            "block_counts": [self.metered_link.blocks_sent, collector.archived_count],
            "output_shape": self.metered_link.spec.output_shape,
            "list_lengths": {name: len(each) for name, each in arrays.items()},
            "schedule": schedule_record,
        }
        state = {f"{name}_{i}": each for name in arrays for i, each in enumerate(arrays[name])}
        return state | {"record": np.frombuffer(json.dumps(record).encode(), np.uint8)}

    def set_state(self, state: State) -> None:
        record = json.loads(state["record"].tobytes())
        if record.get("version") != CHECKPOINT_VERSION:
            raise CheckpointVersionError
        context, collector = self.schedule.context, self.schedule.collector
        arrays = {
            name: [state[f"{name}_{i}"] for i in range(length)]
            for name, length in record["list_lengths"].items()
        }
        context.round_index, context.step, context.bler = record["position"]
        self.metered_link.blocks_sent, collector.archived_count = record["block_counts"]
        self.metered_link.check_spec(LinkSpec(tuple(record["output_shape"])))
        collector.replay_buffer = ReplayBuffer(*arrays["experience"])
        self.schedule.set_state(record["schedule"], arrays)

    def get_result(self) -> TrainingResult:
        return self.schedule.get_result()

"""Receiver training that is kept only where held-out real blocks confirm it."""

from collections.abc import Callable, Iterable

from numpy.typing import NDArray

from e2e_keras.core import thresholds
from e2e_keras.core.replay_buffer import compute_z_score
from e2e_keras.models.pair import ModemNetworks


def fine_tune_receiver[Stage](
    networks: ModemNetworks,
    stages: Iterable[Stage],
    train_receiver: Callable[[Stage], None],
    score_held_out: Callable[[], NDArray],
    call_indices: NDArray | None = None,
    min_z_score: float = thresholds.RECEIVER_IMPROVEMENT_Z,
) -> None:
    """Train through all `stages`, and leave `networks` with the best weights after any of them.

    `score_held_out` gives rewards [N], which are correlated within each of `call_indices` [N].
    New weights are the best if their rewards lead by more than `min_z_score` standard errors.
    """
    best_rewards, best_weights = score_held_out(), networks.get_weights()
    for stage in stages:
        train_receiver(stage)
        rewards = score_held_out()
        if compute_z_score(rewards - best_rewards, call_indices) > min_z_score:
            best_rewards, best_weights = rewards, networks.get_weights()
    networks.set_weights(best_weights)

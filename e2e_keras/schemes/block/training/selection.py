"""Chooses between the starting modem and the learned one."""

from numpy.typing import NDArray

from e2e_keras.core import thresholds
from e2e_keras.core.replay_buffer import ReplayBuffer
from e2e_keras.schemes.block.training import tuning
from e2e_keras.schemes.block.training.receiver_optimizer import ReceiverOptimizer


def compare_on_link(
    optimizer: ReceiverOptimizer, start_weights: list[NDArray], block_count: int
) -> tuple[ReplayBuffer, float]:
    """The learned modem's blocks, and its lead in real errors, in standard errors."""
    modem, encoders, errors = optimizer.loops.modem, [], []
    candidates = [start_weights, modem.networks.get_weights()]
    for weights in candidates:
        modem.networks.set_weights(weights)
        encoders.append(modem.codebook.__getitem__)
    batches = optimizer.collector.send_interleaved(encoders, block_count)
    for weights, batch in zip(candidates, batches, strict=True):
        modem.networks.set_weights(weights)
        optimizer.update_closed_form()
        errors.append(optimizer.loops.scorer.score_real(batch).errors.astype(float))
    return batches[1], batches[0].compute_z_score(errors[0] - errors[1])


def select_best_modem(
    optimizer: ReceiverOptimizer, start_weights: list[NDArray], z_score: float
) -> bool:
    """Load the better modem, and return whether it is the starting one.

    The learned modem's real `z_score` decides if it is significant, or after a model mismatch.
    Otherwise simulated error counts do.
    """
    modem, policy = optimizer.loops.modem, optimizer.policy
    candidates = [start_weights, modem.networks.get_weights()]
    threshold = (
        thresholds.GAUSSIAN_MODEM_SELECTION_Z if modem.is_gaussian else thresholds.MODEM_SELECTION_Z
    )
    if abs(z_score) <= (
        0 if policy.has_model_mismatch or policy.has_trained_receiver else threshold
    ):
        noise_scale, blers = optimizer.find_noise_scale(tuning.FINAL_BLER), []
        for weights in candidates:
            modem.networks.set_weights(weights)
            optimizer.update_closed_form(noise_scale)
            rng = optimizer.context.create_rng("contest")
            blers.append(optimizer.loops.scorer.estimate_bler(rng, noise_scale, is_precise=True))
        z_score = blers[0] - blers[1]
    modem.networks.set_weights(candidates[int(z_score > 0)])
    optimizer.estimate_reward()
    return bool(z_score <= 0)

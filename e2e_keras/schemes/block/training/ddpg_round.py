"""The updates of one DDPG round for short blocks, and their counterpart for a fixed code."""

import numpy as np
from numpy.typing import NDArray

from e2e_keras.core.replay_buffer import ReplayBuffer
from e2e_keras.schemes.block.training import tuning
from e2e_keras.schemes.block.training.receiver_optimizer import ReceiverOptimizer
from e2e_keras.schemes.block.training.updates import BlockUpdateLoops, LoopParameters
from e2e_keras.training.context import build_cosine_decay

FINAL_RATE_SCALE = 0.4  # of the receiver's fit after the last round


def compute_exploration(optimizer: ReceiverOptimizer) -> float:
    """The standard deviation per axis of the noise that is added to the transmitted codewords."""
    noise_scale = optimizer.find_noise_scale(tuning.DDPG_BLER)
    return tuning.EXPLORATION * optimizer.loops.compute_rate_scales(noise_scale)[0]


def run_ddpg_updates(optimizer: ReceiverOptimizer, index: int, round_count: int) -> None:
    """Round `index` ends when the reward converges. The learning rates decay in the last round."""
    context, loops, policy = optimizer.context, optimizer.loops, optimizer.policy
    is_last, rate_schedules = index == round_count - 1, _plan_loops(loops, index, round_count)
    noise_scale = optimizer.find_noise_scale(tuning.get_target_bler(index, round_count))
    actor_scale, receiver_scale = loops.compute_rate_scales(noise_scale)
    exploration = compute_exploration(optimizer)
    replay, held_out = optimizer.select_replay(exploration)
    parameters = LoopParameters(
        np.ones(rate_schedules.shape[1]),
        loops.step_multiplier * actor_scale,
        loops.step_multiplier * receiver_scale,
        noise_scale,
        policy.select_real_share(loops.modem, replay),
    )
    loops.reset_critic()
    if policy.has_model_mismatch:  # fit the critic to the real rewards before the actor moves
        run_ddpg_loop(optimizer, replay, parameters._replace(actor_scale=0.0))
    if policy.has_trained_receiver:  # after a mismatch, stay close to the real blocks
        parameters = parameters._replace(trust_radius=exploration / 2)

    rewards: list[float] = []
    for rate_schedule in rate_schedules:
        parameters = parameters._replace(rate_schedule=rate_schedule)
        if trust := policy.select_trust(loops, held_out, context.create_rng("trust")):
            # The fitted slope is valid only within the exploration noise.
            radius = min(parameters.trust_radius, exploration)
            parameters = parameters._replace(trust=trust, noise_scale=1.0, trust_radius=radius)
        rewards.append(run_ddpg_loop(optimizer, replay, parameters))
        if not (is_last or parameters.trust) and _has_converged(rewards):
            break
    context.scalars["check/trust"] = parameters.trust
    if is_last:  # without real blocks, whose exploration noise would bias the receiver
        optimizer.fit_receiver(FINAL_RATE_SCALE)
    optimizer.estimate_reward()


def run_ddpg_loop(
    optimizer: ReceiverOptimizer, replay: ReplayBuffer, parameters: LoopParameters
) -> float:
    """Run one compiled loop of updates. Returns the mean reward on the surrogate afterwards."""
    optimizer.update_closed_form(parameters.noise_scale)
    context = optimizer.context
    losses = optimizer.loops.run_ddpg_loop(replay, parameters, context.create_rng("learn"))
    context.record_updates(parameters.rate_schedule, **losses._asdict())
    return optimizer.estimate_reward(parameters.noise_scale)


def run_receiver_updates(optimizer: ReceiverOptimizer, index: int, round_count: int) -> None:
    """Give a fixed code's receiver every update that `run_ddpg_updates` could give it."""
    loops, policy, replay = optimizer.loops, optimizer.policy, optimizer.select_replay()[0]
    real_share = policy.select_real_share(loops.modem, replay)
    rate_schedules = _plan_loops(loops, index, round_count)
    if policy.has_model_mismatch:
        rate_schedules = np.concatenate([np.ones_like(rate_schedules[:1]), rate_schedules])
    if not optimizer.uses_closed_form:
        for rate_schedule in rate_schedules.reshape(-1, loops.update_count):
            optimizer.run_loop(replay, real_share, rate_schedule)
    if index == round_count - 1:
        optimizer.fit_receiver(FINAL_RATE_SCALE, real_share)
    optimizer.estimate_reward()


def _plan_loops(loops: BlockUpdateLoops, index: int, round_count: int) -> NDArray:
    """Learning-rate factors [loops, updates] for round `index`."""
    loop_count = tuning.get_max_loop_count(index, round_count)
    shape = (loop_count, loops.update_count * loops.step_multiplier)
    return build_cosine_decay(*shape) if index == round_count - 1 else np.ones(shape)


def _has_converged(rewards: list[float]) -> bool:
    """`rewards` are negative, so a value nearer zero is better."""
    return len(rewards) > 2 and max(rewards[-2:]) <= tuning.CONVERGENCE_RATIO * max(rewards[:-2])

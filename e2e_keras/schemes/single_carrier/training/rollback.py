"""Undoes a DDPG round in which the actor exploited an error of the surrogate."""

from dataclasses import dataclass, field

from numpy.typing import NDArray

from e2e_keras.core import thresholds
from e2e_keras.core.statistics import MeanEstimate
from e2e_keras.schemes.single_carrier.training import tuning
from e2e_keras.schemes.single_carrier.training.scorer import SegmentScorer


@dataclass
class RollbackPoint:
    """The weights before the latest round, and their mean reward on real frames."""

    weights: list[NDArray] = field(default_factory=list)
    reward: MeanEstimate | None = None

    def restore_if_better(self, scorer: SegmentScorer, reward: MeanEstimate | None) -> bool:
        """Go back if the current real `reward`, or the refitted surrogate, shows a loss.

        Returns whether it did. If not, the current weights become the rollback point.
        """
        networks = scorer.modem.networks
        current_weights = networks.get_weights()
        if self.weights:
            has_regressed = (
                not scorer.modem.profile.fades  # a few faded frames are too noisy to decide
                and self.reward
                and reward
                and self.reward.is_above(reward, thresholds.REWARD_DROP_Z)
            )
            simulated_reward = scorer.estimate_reward()
            networks.set_weights(self.weights)
            if has_regressed or scorer.estimate_reward() > simulated_reward + tuning.ROLLBACK_GAP:
                self.reward = None  # or one outlier could undo every round
                return True
            networks.set_weights(current_weights)
        self.weights, self.reward = current_weights, reward
        return False

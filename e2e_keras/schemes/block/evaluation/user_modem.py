"""A user's `encode` and `decode` for short blocks."""

import numpy as np
from numpy.typing import ArrayLike

from e2e_keras.core.units import Floats, Messages, build_bit_table
from e2e_keras.evaluation.user_modem import MAX_LLR, MIN_REPEAT_COUNT, UserModem
from e2e_keras.transceivers.validation import validate_blocks


class BlockUserModem(UserModem):
    RECEIVE_METHOD = "decode"

    def sample_test_messages(self, rng: np.random.Generator) -> Messages:
        messages = np.arange(self.settings.message_count, dtype=np.int32)
        return rng.permutation(messages.repeat(MIN_REPEAT_COUNT))

    def decode(self, received: ArrayLike) -> Messages:
        blocks = validate_blocks(received, self.received_length)
        messages = self.call_receiver(blocks)
        if messages.shape != (len(blocks),):
            raise self.create_error(
                f"decode must return messages [{len(blocks)}]; got shape {list(messages.shape)}"
            )
        is_valid = np.isin(messages, np.arange(self.settings.message_count))
        if not is_valid.all():
            raise self.create_error(
                f"decode must return whole numbers from 0 to {self.settings.message_count - 1}; "
                f"got {messages[~is_valid][0]}"
            )
        return messages.real.astype(np.int32)

    def llr(self, received: ArrayLike) -> Floats:
        """The modem gives hard decisions only, so every LLR is saturated."""
        return MAX_LLR * (1 - 2 * build_bit_table(self.bits)[self.decode(received)].astype("f"))

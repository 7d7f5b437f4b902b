"""An exported transceiver behind TF Serving or the embedded server. Needs no TensorFlow."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from e2e_keras.core.units import Blocks, Floats, Messages, from_iq
from e2e_keras.errors import UserError
from e2e_keras.protocol.client import PredictionClient
from e2e_keras.protocol.tensors import get_shape
from e2e_keras.transceivers.base import Decisions, SoftDecisions, Transceiver
from e2e_keras.transceivers.validation import validate_iq, validate_messages


class ServedTransceiver(Transceiver):
    """The model `name` at `address` (HOST:PORT). Every call uses the same version.

    version: a number or a label; by default, the newest at the time of connecting.
    timeout: seconds allowed for each request. Long inputs are split into several.
    """

    def __init__(
        self, address: str, name: str, *, version: int | str | None = None, timeout: float = 30
    ) -> None:
        self._client = PredictionClient(address, name, version, timeout)
        self.version = self._client.version
        signatures = self._client.signatures
        try:  # a protobuf map returns an empty entry for a missing key
            _, self.length, _ = get_shape(signatures["encode"].outputs["iq"])
            _, *antennas, samples, _ = get_shape(signatures["decode"].inputs["iq"])
            _, *frame, self.bits = get_shape(signatures["decode_soft"].outputs["llr"])
        except ValueError:
            self.close()
            raise UserError(
                f"model {name!r} at {address} is not a transceiver: "
                "it lacks the signatures encode, decode and decode_soft"
            ) from None
        self.output_shape, self.frame = (*antennas, samples), math.prod(frame)
        self.received_length = math.prod(self.output_shape)
        if "waveform" in signatures:
            from e2e_keras.waveform.burst import Waveform  # Numba is slow to load

            parameters = self._client.predict_outputs(
                "waveform", np.zeros(1, np.int32), ["waveform"]
            )
            step, roll_off, peak = parameters[0][0].tolist()
            self.waveform = Waveform(round(step), roll_off, peak or None)

    def encode(self, messages: ArrayLike) -> Blocks:
        validated = validate_messages(messages, self.bits, self.frame)
        return from_iq(self._client.predict_outputs("encode", validated, ["iq"])[0])

    def decode(self, received: ArrayLike) -> Messages:
        return self._request_outputs("decode", received, ["messages"])[0]

    def decide(self, received: ArrayLike) -> Decisions:
        return Decisions(*self._request_outputs("decode", received, Decisions._fields))

    def decode_soft(self, received: ArrayLike) -> SoftDecisions:
        if "probabilities" not in self._client.signatures["decode_soft"].outputs:
            return super().decode_soft(received)
        return SoftDecisions(*self._request_outputs("decode_soft", received, SoftDecisions._fields))

    def llr(self, received: ArrayLike) -> Floats:
        return self._request_outputs("decode_soft", received, ["llr"])[0]

    def close(self) -> None:
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request_outputs(
        self, signature: str, received: ArrayLike, outputs: Sequence[str]
    ) -> Sequence[NDArray]:
        return self._client.predict_outputs(
            signature, validate_iq(received, self.output_shape), outputs
        )

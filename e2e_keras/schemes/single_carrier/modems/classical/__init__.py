"""The classical baseline for frames: a constellation, an equaliser and a demapper."""

from e2e_keras.schemes.single_carrier.modems.classical.modem import (
    ClassicalFrameTransceiver,
    KnownFrames,
    build_frames,
    limit_table,
)

__all__ = ["ClassicalFrameTransceiver", "KnownFrames", "build_frames", "limit_table"]

"""Classical codes on PSK and QAM, for any shape. No TensorFlow."""

from e2e_keras.codes.catalogue import Code, list_candidates, list_noncoherent_candidates

__all__ = ["Code", "list_candidates", "list_noncoherent_candidates"]

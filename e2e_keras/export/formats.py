"""The export formats, and how their layout depends on the scheme. Needs no TensorFlow."""

from typing import NamedTuple

from e2e_keras.errors import UserError

TABLE_FORMATS = ("npz", "mat", "csv")
FORMATS = ("savedmodel", "litert", *TABLE_FORMATS, "c")


class ExportLayout(NamedTuple):
    version: int  # of the format, as stored in each export
    has_codebook: bool
    # LiteRT mishandles a frame's networks unless every shape is fixed, and a loop over the batch
    # would take it quadratic time.
    litert_batch_size: int | None
    c_template_prefix: str  # of the templates that hold the scheme's C API
    c_program_inputs: tuple[str, ...]  # of the networks that are translated to C
    has_c_workspace: bool


BLOCK_LAYOUT = ExportLayout(1, True, None, "blocks", ("iq",), False)
FRAME_LAYOUT = ExportLayout(2, False, 1, "frames", ("iq", "messages"), True)


def get_layout(frame: int) -> ExportLayout:
    return BLOCK_LAYOUT if frame == 1 else FRAME_LAYOUT


def check_format(format_name: str, frame: int, *, fixed_point: bool = False) -> None:
    """Reject a table format or fixed point for a model that has no codebook."""
    if (fixed_point or format_name in TABLE_FORMATS) and not get_layout(frame).has_codebook:
        subject = "--fixed-point rounds" if fixed_point else f"the format {format_name} holds"
        raise UserError(
            f"{subject} a codebook, and a model of frames has none; "
            "export it in floating point as savedmodel, litert or c"
        )

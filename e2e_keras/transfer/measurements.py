"""Find the evaluation from which `send` chooses its code rate."""

import re
from typing import Any

from e2e_keras.errors import UserError
from e2e_keras.runs.directory import Run, read_json


def find_newest_point(run: Run) -> dict[str, Any] | None:
    """The newest evaluated point on the run's own link, in the lower half of its training SNRs."""
    channel = run.settings.channel
    paths = sorted(
        run.folder.glob("evaluations/*/evaluation.json"),
        key=lambda path: (len(path.parent.name), path.parent.name),
        reverse=True,
    )
    # Python objects can share a MODULE:NAME, so it identifies no link in a file without `own_link`.
    is_unique_name = not re.fullmatch(r"[\w.]+(?<!\.py):[^\W\d][\w.]*", channel)
    low, high = run.settings.snr_range[0], run.settings.middle_snr_db
    for path in [*paths, *run.folder.glob("evaluation.json")]:
        stored = read_json(path, "points")
        is_own_link = stored.get("own_link", is_unique_name or path.parent == run.folder)
        if is_own_link and stored.get("channel", channel) == channel:
            try:
                for point in reversed(stored["points"]):
                    if point["snr_db"] is None or low <= point["snr_db"] <= high:
                        return point
            except (KeyError, TypeError) as error:
                raise UserError(f"{path} is damaged; give --rate") from error
    return None

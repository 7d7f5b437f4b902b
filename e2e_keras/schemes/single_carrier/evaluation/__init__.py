"""The baselines, user modems and figures of single-carrier frames."""

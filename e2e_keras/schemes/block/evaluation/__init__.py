"""The baselines, user modems and figures of short blocks."""

"""An evaluation as a terminal summary, an HTML page, CSV and JSON."""

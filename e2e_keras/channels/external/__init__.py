"""Links that run outside this package: functions, programs and flowgraphs."""

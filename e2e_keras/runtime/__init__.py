"""Ways to run numerical work quickly: sessions, XLA, tiles and Dask."""

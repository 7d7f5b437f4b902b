"""Many runs at once, on local processes or a Dask cluster."""

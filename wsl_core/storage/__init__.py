"""The on-disk formats of runs, benchmarks and the cache. Nothing here imports torch."""

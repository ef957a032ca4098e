"""Private servers, workers and the record of what ran, for the tests, the fault run and the benchmarks."""

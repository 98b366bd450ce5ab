"""Speed and dependability beside the peers. Run all with `python -m benchmarks`."""

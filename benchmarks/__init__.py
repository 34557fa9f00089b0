"""Speed, memory and quality measurements. docs/benchmarks.md has the results."""

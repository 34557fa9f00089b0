"""Speed, memory and quality measurements. docs/internals/benchmarks.md has the results."""

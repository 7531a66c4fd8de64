"""`make bench`, or `python -m benchmarks [cuts] [gpu] [training] [scale]`. Prints Markdown tables."""

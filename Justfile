set positional-arguments

# List the recipes
default:
    @just --list

# Train on the digits under the tracer, print the summary and save timing.png
demo:
    ./dev demo

# Run the tests
test *args:
    ./dev test "$@"

# ruff, mypy and import-linter
lint:
    ./dev lint

# Format the code, and fix what ruff can
format:
    ./dev run ruff check --fix
    ./dev run ruff format

# Build the sdist and the wheel into dist/
build:
    ./dev run python -m build

# Step time under the tracer and its peers; use a quiet machine
bench *args:
    ./dev run python benchmarks/overhead.py "$@"

# The statistics kernel against x.sum()
bench-kernel:
    ./dev run python benchmarks/kernel.py

# Memory over 10,000 steps
bench-memory *args:
    ./dev run python benchmarks/memory.py "$@"

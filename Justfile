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

# The tests of the PyTensor and JAX adapters, on Python 3.12 with the newest PyTensor, PyMC, JAX, Flax and Optax
test-newest *args:
    ./dev test-newest "$@"

# Trace, collect, read and each command, with the lowest versions that pyproject.toml admits and without torch
test-lowest *args:
    ./dev test-lowest "$@"

# The tests of the PyTorch adapter on torch 2.11 and on the newest release; each takes several GB of disk
test-torch *args:
    ./dev test-torch 2.11 "$@"
    ./dev test-torch newest "$@"

# PyTorch's op_db and module_db, traced against untraced, in each mode
transparency *args:
    ./dev run python benchmarks/transparency.py "$@"

# Real training stacks in each mode, eager and compiled: results, steps, memory and the lives of tensors
stacks *args:
    ./dev run python benchmarks/stacks.py "$@"

# Real architectures in checked mode: no alarm in the healthy ones, and the right one in two that are broken
architectures *args:
    ./dev architectures "$@"

# The tests that are too slow for CI, such as every sample program under Inductor
test-slow *args:
    ./dev test -m slow "$@"

# All that needs a GPU, in 8 minutes: its tests, the sanitizer and the benchmarks. Writes gpu.json
gpu *args:
    ./dev run python benchmarks/gpu_check.py "$@"

# Fetch into .whl what a GPU machine with Python 3.12 and no network is likely to lack
gpu-wheels *packages="pyzmq duckdb plotly":
    ./dev run pip download --no-deps --only-binary=:all: --python-version 3.12 --implementation cp --dest .whl \
        --platform manylinux_2_28_x86_64 --platform manylinux_2_26_x86_64 --platform manylinux2014_x86_64 {{packages}}

# Compile each variant of the Triton kernel for the A100 and the H100, and print its registers and loads
kernel-variants *args:
    ./dev run python benchmarks/kernel_variants.py "$@"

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

# Step time under the tracer and its peers; about 11 minutes on a quiet machine
bench *args:
    ./dev run python benchmarks/overhead.py "$@"

# Step time and compile time under torch.compile
bench-compiled:
    ./dev run python benchmarks/overhead.py --compiled --workloads transformer --seconds 100
    ./dev run python benchmarks/compile_time.py

# What the checks for silent bugs add to checked mode over 200 steps
bench-silent *args:
    ./dev run python benchmarks/silent_cost.py "$@"

# Level 1000 on a LoRA fine-tune of distilgpt2, with and without reading the frozen weights in every step
bench-lora *args:
    ./dev run python benchmarks/lora.py "$@"

# The statistics kernel against x.sum()
bench-kernel:
    ./dev run python benchmarks/kernel.py

# Memory over 10,000 steps
bench-memory *args:
    ./dev run python benchmarks/memory.py "$@"

# Ten times the nodes and the steps; the time to import, to start a run and to print help
bench-scaling *args:
    ./dev run python benchmarks/scaling.py "$@"

# The predicted saving of a fusion beside torch.compile's
bench-fusion:
    ./dev run python benchmarks/fusion.py

# Findings, a diff and each plot on a run of 10M rows
bench-answers *args:
    ./dev run python benchmarks/answers.py "$@"

# A port of distilgpt2, right and with five faults, against its reference; the time to pair 5,000 nodes
bench-port *args:
    ./dev run python benchmarks/port.py "$@"

# Redraw the pictures that the manual takes from the notebooks
pictures:
    ./dev run python benchmarks/notebooks.py

# gradcheck's time and memory beside torch.autograd.gradcheck
bench-gradcheck *args:
    ./dev run python benchmarks/gradcheck.py "$@"

# gradcheck's verdicts on the samples of PyTorch's op_db
gradcheck-ops *args:
    ./dev run python benchmarks/op_db.py "$@"

# How soon `collector where` names a rank that hangs, and how long it takes for 256 ranks
bench-where *args:
    ./dev run python benchmarks/where.py "$@"

# Kill the collector 100 times under three senders and a reader; about four minutes
soak *args:
    ./dev run python benchmarks/soak.py "$@"

# Run 100 trials in process pools, and count the runs that are lost
pool-sweep *args:
    ./dev run python benchmarks/pool_sweep.py "$@"

# Fuzz the collector's decoder
fuzz seconds="120":
    ./dev run pip install --quiet atheris
    ./dev run python benchmarks/fuzz.py -max_total_time="$1"

# Cut and restore the link between two network namespaces; needs root
netns *args:
    ./dev run python benchmarks/netns.py "$@"

# Rows, tensors and senders that one collector takes
bench-ingest *args:
    ./dev run python benchmarks/ingest.py "$@"

# Summaries, one step and Dask on a run of 100M rows
bench-reading *args:
    ./dev run python benchmarks/reading.py "$@"

# Time and size of the report and the export of a run of 10M rows
bench-report *args:
    ./dev run python benchmarks/report.py "$@"

# How soon the live page shows an alarm, and what a poll costs, on a short run and on one of 10M rows
bench-live *args:
    ./dev run python benchmarks/live_page.py "$@"

# One tensor of 3 GB, there and back
bench-tensor *args:
    ./dev run python benchmarks/large_tensor.py "$@"

# Training speed while the collector is away, and what kill -9 of the job loses
bench-outage *args:
    ./dev run python benchmarks/outage.py "$@"

# A Flax transformer's step under jax_jit against jax.jit, and the time to compile
bench-jax *args:
    ./dev run python benchmarks/jax_step.py "$@"

# PyTensor: recording, level 1000 beside its debugging modes, and an audit of 1,000 runs
bench-pytensor *args:
    ./dev run python benchmarks/symbolic.py "$@"

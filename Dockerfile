# An image whose nodes need no package index: the driver's environment and the workers' are built here.
# docs/install.md says how to build and run it.
ARG BASE=nvidia/cuda:13.0.2-cudnn-devel-ubuntu24.04
FROM ${BASE}

# Triton compiles against Python's headers at run time. bubblewrap is the code environment's sandbox.
# libibverbs finds no InfiniBand device without its providers, and NCCL then falls back to sockets.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        bubblewrap build-essential ca-certificates git ibverbs-providers libibverbs1 libnuma1 \
        python3.12-dev python3.12-venv \
    && rm -rf /var/lib/apt/lists/*
RUN python3.12 -m venv /opt/uv && /opt/uv/bin/pip install --no-cache-dir uv

ARG ENVIRONMENTS="vllm sglang mcore"
ARG DEVICE=cuda
ARG MAX_JOBS=4
ENV NEMO_RL_VENV_DIR=/opt/nemo_rl_venvs PATH=/opt/nemo-rl/.venv/bin:$PATH

WORKDIR /opt/nemo-rl
COPY . .
# One layer, so that the environments share their common packages through hard links.
RUN /opt/uv/bin/uv sync --no-default-groups --group pins --extra automodel --extra loggers \
    && if [ -n "$ENVIRONMENTS" ]; then UV_COMPILE_BYTECODE=1 python tools/build_venvs.py $ENVIRONMENTS --device "$DEVICE"; fi \
    && /opt/uv/bin/uv cache clean

WORKDIR /workspace
CMD ["nemo-rl", "--help"]

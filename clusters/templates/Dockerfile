# An image for a cluster's nodes. In a checkout of vramsweep: docker build --tag vramsweep --file FILE .
# torch's wheels bring the CUDA libraries, and NVIDIA's container runtime brings the driver.
# `vramsweep cluster template dockerfile` sets each ARG from the local environment, because a Ray driver that attaches
# from outside the image needs the same Ray and Python versions, down to the patch level.
ARG PYTHON_VERSION=3.14
FROM python:${PYTHON_VERSION}-slim

# KubeRay's probes use wget, `ray up` uses rsync and ssh, and torch.compile needs a compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md requirements/latest.txt /src/
COPY orchestrator /src/orchestrator
COPY tasks /src/tasks
COPY clusters /src/clusters
# Arguments to `uv pip install` that pin the libraries' versions.
ARG VERSION_PINS="--constraints /src/latest.txt"
# torch's default build needs NVIDIA driver 580 or later. An older driver or a V100 needs cu126, with torch 2.14 or older.
ARG TORCH_BUILD=
RUN pip install --no-cache-dir uv \
    && uv pip install --no-cache --system --compile-bytecode ${TORCH_BUILD:+--torch-backend $TORCH_BUILD} \
        $VERSION_PINS '/src[cluster]' \
    && rm -rf /src

ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
WORKDIR /work

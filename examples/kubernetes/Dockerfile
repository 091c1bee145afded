# From the repository's root:
#   docker build -f examples/kubernetes/Dockerfile -t REGISTRY/paceline-train .

# The toolkit is needed only to build. With a driver older than 580, take an image of CUDA 12.
FROM nvidia/cuda:13.0.1-cudnn-devel-ubuntu24.04 AS build
WORKDIR /src
COPY . .
RUN ./run wheel

FROM ubuntu:24.04
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
RUN pip install --no-cache-dir torch
RUN --mount=from=build,source=/src/dist,target=/dist pip install --no-cache-dir /dist/paceline-*.whl

# Where some clusters, such as GKE, mount NVIDIA's driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY examples/kubernetes/train.py /app/train.py
USER 1000:1000

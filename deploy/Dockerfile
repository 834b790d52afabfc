# From the repository's root:  docker build -f deploy/Dockerfile -t baton:0.1.0 .
# For GPUs, add:               --build-arg BASE=nvidia/cuda:12.8.1-runtime-ubuntu24.04
ARG BASE=debian:bookworm-slim

FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends libclang-dev libibverbs-dev
WORKDIR /src
COPY . .
# CMAKE=true keeps ibverbs-sys from compiling rdma-core, of which it uses nothing.
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    CMAKE=true cargo build --release --locked --features rdma && cp target/release/baton /baton

FROM ${BASE}
# The chart probes with curl on hosts that serve no HTTP themselves.
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/* && install -d -o 65532 -g 65532 /cache
COPY --from=build /baton /usr/local/bin/baton
# Models, the CPU's packed weights and compiled GPU kernels are kept here.
ENV XDG_CACHE_HOME=/cache
# From 2.24 until 2.26.5, NCCL otherwise fails in a container that lacks SYS_NICE. With this it uses /dev/shm.
ENV NCCL_CUMEM_HOST_ENABLE=0
USER 65532:65532
EXPOSE 30000
ENTRYPOINT ["baton"]
CMD ["--help"]

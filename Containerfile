# glibc, because the CEL library has no build for musl.
ARG BASE=docker.io/library/python:3.11-slim-bookworm

FROM $BASE AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN python -m venv /opt/gpuledger \
    && /opt/gpuledger/bin/pip install --no-cache-dir --constraint constraints.txt '.[aws,externalgrpc,kv-events]'

FROM $BASE
COPY --from=build /opt/gpuledger /opt/gpuledger
# pip has compiled everything, so the root file system can be read-only. Only /tmp is written to.
ENV PATH=/opt/gpuledger/bin:$PATH PYTHONDONTWRITEBYTECODE=1 PYTHONUNBUFFERED=1 HOME=/tmp
USER 65532:65532
ENTRYPOINT ["gpuledger"]

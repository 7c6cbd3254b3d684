# Untried: this file has never been built. From the repository's root:
#   docker build -f deploy/Dockerfile -t sqs-cloud .
#   docker run --init --gpus all -p 8765:8765 -e SQS_API_KEY -v sqs-cache:/cache sqs-cloud MODEL
# It listens beyond loopback, so it refuses to start without a key. /metrics asks for the same key.

FROM python:3.12-slim
# cloud or vllm. vLLM compiles kernels as it starts.
ARG EXTRA=cloud
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY sqs_core sqs_core
COPY export export
COPY edge_runtime edge_runtime
COPY cloud_verifier cloud_verifier
COPY sqs_bench sqs_bench
RUN pip install --no-cache-dir ".[$EXTRA]" && useradd --create-home --uid 1000 sqs && install -d -o sqs /cache

USER sqs
WORKDIR /cache
# Compiled kernels stay under the home folder and /tmp, since a volume may be mounted noexec.
ENV SQS_CACHE=/cache HF_HOME=/cache/huggingface
# GKE mounts the driver there, and tells neither the loader nor the shell.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
# A variable and not a flag, so that `docker run` can still pass --host.
ENV SQS_HOST=0.0.0.0
EXPOSE 8765
HEALTHCHECK --start-period=30m CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8765/health')"]
ENTRYPOINT ["sqs-cloud", "--log-json"]

# This image has not been built or run.
#
#   docker build -t areno .
#   docker run --gpus all -v "$PWD:/job" areno run recipe.toml

FROM python:3.11-slim

# The compiler builds the CPU's kernels now, and Triton needs it at run time.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/areno
RUN pip install --no-cache-dir --constraint /opt/areno/constraints.txt /opt/areno

WORKDIR /job
ENTRYPOINT ["areno"]

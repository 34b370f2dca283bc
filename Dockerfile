# One image for every Purgeline service in docker-compose.yml.
FROM python:3.14-slim-trixie

# LightGBM needs OpenMP. On a GPU, Triton compiles C even for eager operators, and `torch.compile` needs C++.
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 gcc g++ libc6-dev \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /source/
COPY dagster_project /source/dagster_project
COPY assets /source/assets
COPY resources /source/resources
COPY warehouse /source/warehouse
COPY ml /source/ml
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[cluster,timesfm]' && rm -rf /source

# Compose runs it as the workspace's owner, who has no account here. Any user may write to the cache.
RUN mkdir --mode 1777 /cache /sockets
ENV PURGELINE_WORKSPACE=/workspace HOME=/cache USER=purgeline PYTHONUNBUFFERED=1
USER 1000:1000
WORKDIR /workspace
ENTRYPOINT ["purgeline"]

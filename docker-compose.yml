# A workspace with `executor: celery`, as a cluster on one machine. docs/operations.md says what goes into .env.
name: purgeline

x-purgeline: &purgeline
  build: .
  init: true
  restart: unless-stopped
  user: ${PURGELINE_USER:?Set it to the uid:gid that owns the workspace}
  # For what `alerts:` names, and a model hub's token.
  env_file: [{path: .env, required: false}]
  environment: &environment
    PURGELINE_WORKSPACE: /workspace
    PURGELINE_POSTGRES_URL: postgresql://purgeline@postgres:5432/purgeline
    PGPASSWORD: ${POSTGRES_PASSWORD:?Set it, for instance to the output of openssl rand -hex 24}
    PURGELINE_REDIS_URL: redis://:${REDIS_PASSWORD:?Set it, for instance to the output of openssl rand -hex 24}@redis:6379/0
    PURGELINE_MLFLOW_URL: http://mlflow:5050
  volumes:
    - &workspace
      type: bind
      source: ${PURGELINE_WORKSPACE:?Set it to the folder that holds purgeline.yaml}
      target: /workspace
    - cache:/cache
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_healthy}
    mlflow: {condition: service_healthy}
  logging: &logging
    driver: local

x-health: &health
  interval: 1m
  timeout: 50s
  retries: 3
  start_period: 5m
  start_interval: 10s

# The web server stops a run through a socket that the daemon made.
x-dagster: &dagster
  <<: *purgeline
  environment:
    <<: *environment
    TMPDIR: /sockets
  volumes: [*workspace, "cache:/cache", "sockets:/sockets"]

x-worker: &worker
  <<: *purgeline
  shm_size: 1gb
  healthcheck:
    <<: *health
    test: [CMD, purgeline, health, worker]

services:
  postgres:
    image: postgres:17-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_USER: purgeline
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, purgeline]
    logging: *logging

  redis:
    image: redis:7-bookworm
    restart: unless-stopped
    user: redis
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?}
    # The password goes in on standard input, since any user of the host can read a command line.
    command:
      - sh
      - -c
      - |
        exec redis-server - <<END
        appendonly yes
        requirepass "$$REDISCLI_AUTH"
        END
    volumes: ["redis:/data"]
    healthcheck:
      <<: *health
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
    logging: *logging

  mlflow:
    <<: *purgeline
    command: [service, mlflow, --host, 0.0.0.0, --port, "5050"]
    ports: ["127.0.0.1:${MLFLOW_PORT:-5050}:5050"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, purgeline, health, mlflow, --port, "5050"]

  webserver:
    <<: *dagster
    command: [service, webserver, --host, 0.0.0.0, --port, "3000"]
    ports: ["127.0.0.1:${DAGSTER_PORT:-3000}:3000"]
    healthcheck:
      <<: *health
      test: [CMD, purgeline, health, webserver, --port, "3000"]

  daemon:
    <<: *dagster
    command: [service, daemon]
    healthcheck:
      <<: *health
      test: [CMD, purgeline, health, daemon]

  worker:
    <<: *worker
    command: [worker]
    deploy:
      replicas: ${WORKERS:-2}

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    command: [worker, --gpu]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  # It only reads the workspace, and gets no password.
  explorer:
    <<: *purgeline
    command: [service, explorer, --host, 0.0.0.0, --port, "8050"]
    ports: ["127.0.0.1:${EXPLORER_PORT:-8050}:8050"]
    env_file: []
    environment: {}
    volumes:
      - <<: *workspace
        read_only: true
      - cache:/cache
    depends_on:
      mlflow: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, purgeline, health, explorer, --port, "8050"]

volumes:
  postgres:
  redis:
  cache:
  sockets:

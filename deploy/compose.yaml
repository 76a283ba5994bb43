# A scheduler and two workers on one machine, and a job to run on them:
#   docker compose -f deploy/compose.yaml up --build --detach
#   docker compose -f deploy/compose.yaml run --rm job
name: distfactor

x-role: &role
  image: distfactor:0.1.0
  pull_policy: never
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - data:/data
    - ../jobs:/jobs:ro
    - /tmp # on disk, because workers spill to it

services:
  scheduler:
    <<: *role
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [dask, scheduler, --host, 0.0.0.0, --port, "8786", --dashboard-address, "0.0.0.0:8787"]
    restart: unless-stopped
    # Any client that can connect to the scheduler can run code on its workers, so publish on loopback only.
    ports:
      - 127.0.0.1:8786:8786
      - 127.0.0.1:8787:8787
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8787/health')"]
      interval: 5s
      timeout: 5s
      retries: 12

  worker:
    <<: *role
    command: [dask, worker, "tcp://scheduler:8786", --nthreads, "2", --memory-limit, 4GiB, --no-dashboard]
    restart: unless-stopped
    depends_on:
      scheduler:
        condition: service_healthy
    deploy:
      replicas: 2
      resources:
        limits:
          memory: 4G

  job:
    <<: *role
    profiles: [job]
    command: [distfactor, run, /jobs/nightly.toml, --scheduler, "tcp://scheduler:8786", --output, /data/nightly]
    depends_on: [worker]

volumes:
  data:

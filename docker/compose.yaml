# MySQL and Redis for local use:
#
#   docker compose -f docker/compose.yaml up --detach --wait
#   make demo DATABASE_URL=mysql+pymysql://queuety:queuety@127.0.0.1/queuety BROKER_URL=redis://127.0.0.1/0
#
# With the migration, two workers for examples/scheduled.py, and Flower on http://127.0.0.1:5555:
#
#   docker compose -f docker/compose.yaml --profile example up --build --detach --wait
#
# Set MYSQL_PORT, REDIS_PORT or FLOWER_PORT if the usual port is taken. The passwords are for local use only.
name: queuety

x-app: &app
  profiles: [example]
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  environment:
    # One database goes with one broker, so this leaves `queuety` and Redis's database 0 to yours.
    DATABASE_URL: mysql+pymysql://queuety:queuety@mysql/queuety_example
    BROKER_URL: redis://redis/1
    EXAMPLE_REMOTE_CONTROL: "on"

x-after-migration: &after-migration
  migrate:
    condition: service_completed_successfully
  redis:
    condition: service_healthy

services:
  mysql:
    image: mysql:8.4
    environment:
      MYSQL_DATABASE: queuety
      MYSQL_USER: queuety
      MYSQL_PASSWORD: queuety
      MYSQL_RANDOM_ROOT_PASSWORD: "yes"
    ports:
      - "127.0.0.1:${MYSQL_PORT:-3306}:3306"
    volumes:
      - mysql:/var/lib/mysql
      - ./example-database.sql:/docker-entrypoint-initdb.d/example-database.sql:ro
    healthcheck:
      # Over TCP, because the temporary server that sets up the data folder listens on a socket only.
      test: ["CMD", "mysql", "-h127.0.0.1", "-uqueuety", "-pqueuety", "-e", "SELECT 1", "queuety"]
      interval: 2s
      timeout: 5s
      retries: 15
      start_period: 60s

  redis:
    image: redis:7
    ports:
      - "127.0.0.1:${REDIS_PORT:-6379}:6379"
    healthcheck:
      test: ["CMD", "redis-cli", "ping"]
      interval: 2s
      timeout: 5s
      retries: 15

  migrate:
    <<: *app
    command: celery -A scheduled queuety migrate
    depends_on:
      mysql:
        condition: service_healthy

  worker:
    <<: *app
    command: celery -A scheduled worker --concurrency=2 --task-events --loglevel=INFO
    depends_on: *after-migration
    deploy:
      replicas: 2
    restart: unless-stopped
    # A step that is still running after this is killed, and uses an attempt.
    stop_grace_period: 60s
    healthcheck:
      test: ["CMD-SHELL", "celery -A scheduled inspect ping --timeout 5 --destination celery@$$(hostname)"]
      interval: 15s
      timeout: 15s
      retries: 3
      start_period: 30s

  flower:
    <<: *app
    command: celery -A scheduled flower --basic-auth=queuety:queuety
    depends_on: *after-migration
    restart: unless-stopped
    ports:
      - "127.0.0.1:${FLOWER_PORT:-5555}:5555"
    healthcheck:
      test: ["CMD", "python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:5555/healthcheck')"]
      interval: 5s
      timeout: 5s
      retries: 5
      start_period: 30s

volumes:
  mysql:

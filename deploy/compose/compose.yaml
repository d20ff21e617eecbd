# A playground: two relays between Postgres and Kafka, with traffic, alerts and a dashboard.
# Its password is public, so every port is bound to localhost. See docs/deployment.md.
name: relayd

x-relayd: &relayd
  build: ../..
  environment:
    RELAYD_CONFIG: /etc/relayd/relayd.yaml
    # libpq's own variable, so that a password in relayd.yaml wins.
    PGPASSWORD: &password playground
  volumes:
    - ./relayd.yaml:/etc/relayd/relayd.yaml:ro,z
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  postgres:
    image: &postgres postgres:18
    command: [postgres, -c, wal_level=logical, -c, max_slot_wal_keep_size=2GB]
    environment:
      POSTGRES_DB: shop
      POSTGRES_PASSWORD: *password
    ports: ["127.0.0.1:${POSTGRES_PORT:-15432}:5432"]
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      # Over TCP, as the server that the image starts to initialise the database answers on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
      interval: 2s
      retries: 60

  kafka:
    image: apache/kafka:4.1.1
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_LISTENERS: CONTAINERS://:9092,CONTROLLER://:9093,HOST://:9094
      KAFKA_ADVERTISED_LISTENERS: CONTAINERS://kafka:9092,HOST://127.0.0.1:${KAFKA_PORT:-19092}
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CONTAINERS:PLAINTEXT,CONTROLLER:PLAINTEXT,HOST:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_LOG_RETENTION_HOURS: 24
      KAFKA_NUM_PARTITIONS: 3
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    ports: ["127.0.0.1:${KAFKA_PORT:-19092}:9094"]
    volumes: ["kafka:/var/lib/kafka/data"]

  # Makes the outbox table, and the slot before any event is written.
  setup:
    <<: *relayd
    command: [setup, --create-table]
    healthcheck: {disable: true}
    depends_on:
      postgres: {condition: service_healthy}

  # relayd waits for Kafka by itself.
  relayd:
    <<: *relayd
    deploy: {replicas: 2}
    restart: unless-stopped
    stop_grace_period: 30s  # more than shutdown_timeout
    depends_on:
      setup: {condition: service_completed_successfully}
      kafka: {condition: service_started}

  traffic:
    image: *postgres
    entrypoint: [pgbench, --no-vacuum, --rate=20, --time=86400, --file=/traffic.sql]
    environment: {PGHOST: postgres, PGUSER: postgres, PGDATABASE: shop, PGPASSWORD: *password}
    volumes: ["./traffic.sql:/traffic.sql:ro,z"]
    init: true  # as process 1, pgbench would ignore the signal to stop
    restart: on-failure
    depends_on:
      setup: {condition: service_completed_successfully}

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro,z
      - ../helm/relayd/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro,z

  grafana:
    image: grafana/grafana:12.3.1
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/relayd.json
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/relayd.yaml:ro,z
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/relayd.yaml:ro,z
      - ../helm/relayd/files/dashboard.json:/etc/grafana/dashboards/relayd.json:ro,z

volumes:
  postgres:
  kafka:

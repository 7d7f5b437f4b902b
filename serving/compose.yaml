# TF Serving for everything in saved_models/:  docker compose -f serving/compose.yaml up
# For your own versions and labels, edit models.config here and set MODEL_CONFIG=/config/models.config
# Batching stays off, since merged requests share one status: a bad block would fail other clients.
services:
  serving:
    image: tensorflow/serving:2.22.0
    entrypoint: [tensorflow_model_server]
    command:
      - --port=8500
      - --rest_api_port=8501
      - --model_config_file=${MODEL_CONFIG:-/models/models.config}
      - --model_config_file_poll_wait_seconds=5
      - --allow_version_labels_for_unavailable_models=true
      - --monitoring_config_file=/config/monitoring.config
      - --enable_grpc_healthcheck_service=true
    ports: # loopback only: nothing is authenticated, not even replacing the configuration
      - 127.0.0.1:8500:8500
      - 127.0.0.1:8501:8501
    volumes:
      - ../saved_models:/models:ro
      - .:/config:ro

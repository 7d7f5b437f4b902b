# kubectl apply -k serving
resources:
  - kubernetes.yaml
configMapGenerator:
  - name: e2e-keras-serving
    files:
      - monitoring.config

# Needs a PersistentVolumeClaim named saved-models that holds a copy of saved_models/.
# Copy a new version under a name that is not a number, then rename it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: e2e-keras-serving
spec:
  replicas: 1
  selector:
    matchLabels: {app: e2e-keras-serving}
  template:
    metadata:
      labels: {app: e2e-keras-serving}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8501"
        prometheus.io/path: /monitoring/prometheus/metrics
    spec:
      automountServiceAccountToken: false
      containers:
        - name: serving
          image: tensorflow/serving:2.22.0
          command: [tensorflow_model_server]
          args:
            - --port=8500
            - --rest_api_port=8501
            - --model_config_file=/models/models.config
            - --model_config_file_poll_wait_seconds=5
            - --allow_version_labels_for_unavailable_models=true
            - --monitoring_config_file=/config/monitoring.config
            - --enable_grpc_healthcheck_service=true
          ports:
            - {name: grpc, containerPort: 8500}
            - {name: rest, containerPort: 8501}
          readinessProbe:
            grpc: {port: 8500, service: PredictionService}
          resources:
            requests: {cpu: "2", memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: config, mountPath: /config, readOnly: true}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: saved-models, readOnly: true}
        - name: config
          configMap: {name: e2e-keras-serving}
---
apiVersion: v1
kind: Service
metadata:
  name: e2e-keras-serving
spec:
  type: ClusterIP # nothing is authenticated, so keep it inside the cluster
  selector: {app: e2e-keras-serving}
  ports:
    - {name: grpc, port: 8500, targetPort: grpc}
    - {name: rest, port: 8501, targetPort: rest}

apiVersion: apps/v1
kind: Deployment
metadata: {name: profcol-gateway}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: profcol-gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: profcol-gateway}
    spec:
      serviceAccountName: profcol-gateway
      nodeSelector: {kubernetes.io/os: linux}
      containers:
        - name: profcol
          image: profcol
          args: [--config, /etc/profcol/profcol.yaml]
          env:
            - {name: BACKEND, value: "pyroscope.pyroscope:4040"}
            - {name: BACKEND_DIALECT, value: pyroscope}
            - {name: BACKEND_INSECURE, value: "true"}
          ports:
            - {name: otlp-grpc, containerPort: 4317}
            - {name: otlp-http, containerPort: 4318}
            - {name: metrics, containerPort: 8888}
          readinessProbe: {httpGet: {port: 13133}}
          livenessProbe: {httpGet: {port: 13133}, periodSeconds: 30, failureThreshold: 4}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: profcol, mountPath: /etc/profcol, readOnly: true}
      volumes:
        - {name: profcol, configMap: {name: profcol-gateway}}
---
apiVersion: v1
kind: Service
metadata: {name: profcol-gateway}
spec:
  selector: {app.kubernetes.io/name: profcol-gateway}
  ports:
    - {name: otlp-grpc, port: 4317, appProtocol: grpc}
    - {name: otlp-http, port: 4318}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: profcol-gateway}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: profcol-gateway}
  minReplicas: 2
  maxReplicas: 120
  metrics:
    - {type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 70}}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: profcol-gateway}
spec:
  maxUnavailable: 25%
  selector:
    matchLabels: {app.kubernetes.io/name: profcol-gateway}

# Replace the container `app` with yours, or copy the rest into your own workload.
apiVersion: apps/v1
kind: Deployment
metadata: {name: example}
spec:
  selector:
    matchLabels: {app: example}
  template:
    metadata:
      labels: {app: example}
    spec:
      serviceAccountName: profcol-sidecar
      shareProcessNamespace: true
      nodeSelector: {kubernetes.io/os: linux}
      containers:
        - name: app
          image: python:3.13-slim
          command: [python, -c, "import time\nwhile True: sorted(range(99999), key=str); time.sleep(0.1)"]
          resources:
            limits: {cpu: 200m, memory: 64Mi}
      initContainers:
        # It has no readiness or startup probe, so the application never waits for it.
        - name: profcol
          image: profcol
          restartPolicy: Always
          args: [--config, /etc/profcol/profcol.yaml]
          env:
            - {name: BACKEND, value: "profcol-gateway.profcol-gateway:4317"}
            - {name: BACKEND_INSECURE, value: "true"}
            - {name: K8S_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: K8S_POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          livenessProbe: {httpGet: {port: 13134}, periodSeconds: 30, failureThreshold: 4}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 128Mi}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # CRI-O's older default profile forbids `perf_event_open`. There, make this Unconfined.
            seccompProfile: {type: RuntimeDefault}
            # SELinux lets no ordinary container use BPF. Nodes without SELinux ignore this.
            seLinuxOptions: {type: spc_t}
            capabilities:
              drop: [ALL]
              add: [BPF, PERFMON, SYS_PTRACE, DAC_READ_SEARCH, CHECKPOINT_RESTORE, SYSLOG, IPC_LOCK]
          volumeMounts:
            - {name: profcol, mountPath: /etc/profcol, readOnly: true}
      volumes:
        - {name: profcol, configMap: {name: profcol-sidecar}}

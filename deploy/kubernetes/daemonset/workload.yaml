apiVersion: apps/v1
kind: DaemonSet
metadata: {name: profcol-agent}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: profcol-agent}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: profcol-agent}
    spec:
      serviceAccountName: profcol-agent
      hostPID: true
      nodeSelector: {kubernetes.io/os: linux}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              # These nodes give no access to their kernel.
              - matchExpressions:
                  - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
                  - {key: type, operator: NotIn, values: [virtual-kubelet]}
      tolerations:
        - {operator: Exists, effect: NoSchedule}
      containers:
        - name: profcol
          image: profcol
          args: [--config, /etc/profcol/profcol.yaml]
          env:
            - {name: BACKEND, value: "profcol-gateway.profcol-gateway:4317"}
            - {name: BACKEND_INSECURE, value: "true"}
            - {name: K8S_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          ports:
            - {name: metrics, containerPort: 8888}
          readinessProbe: {httpGet: {port: 13133}}
          livenessProbe: {httpGet: {port: 13133}, periodSeconds: 30, failureThreshold: 4}
          resources:
            requests: {cpu: 20m, memory: 128Mi}
            limits: {memory: 384Mi}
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
            # A runtime's default profile lets a container inspect only others under that profile.
            appArmorProfile: {type: Unconfined}
          volumeMounts:
            - {name: profcol, mountPath: /etc/profcol, readOnly: true}
      volumes:
        - {name: profcol, configMap: {name: profcol-daemonset}}

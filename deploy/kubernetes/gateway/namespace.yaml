apiVersion: v1
kind: Namespace
metadata:
  name: profcol-gateway
  labels: {pod-security.kubernetes.io/enforce: restricted}

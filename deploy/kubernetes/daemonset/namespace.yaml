apiVersion: v1
kind: Namespace
metadata:
  name: profcol
  # The lower levels of Pod Security allow neither hostPID nor these capabilities.
  labels: {pod-security.kubernetes.io/enforce: privileged}

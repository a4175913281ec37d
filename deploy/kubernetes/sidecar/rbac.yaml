apiVersion: v1
kind: ServiceAccount
metadata: {name: profcol-sidecar}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: profcol-sidecar}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: profcol-sidecar}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: profcol-sidecar}
subjects:
  - {kind: ServiceAccount, name: profcol-sidecar}

apiVersion: v1
kind: ServiceAccount
metadata: {name: profcol-agent}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: profcol-agent}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: profcol-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: profcol-agent}
subjects:
  - {kind: ServiceAccount, name: profcol-agent}

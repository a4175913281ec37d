apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: default
resources: [rbac.yaml, workload.yaml]
configMapGenerator:
  - name: profcol-sidecar
    files: [profcol.yaml]
images:
  - {name: profcol, newName: profcol, newTag: 0.1.0}

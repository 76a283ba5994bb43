# Only the launcher calls the Kubernetes API. The Dask pods get no service account token.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: distfactor-launcher
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: distfactor-launcher
rules:
  # Kubernetes cannot restrict the verb `create` by resource name.
  - apiGroups: [kubernetes.dask.org]
    resources: [daskjobs]
    verbs: [create]
  - apiGroups: [kubernetes.dask.org]
    resources: [daskjobs]
    resourceNames: [distfactor-nightly]
    verbs: [get, delete]
  - apiGroups: [""]
    resources: [pods, pods/log]
    resourceNames: [distfactor-nightly-runner]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: distfactor-launcher
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: distfactor-launcher
subjects:
  - kind: ServiceAccount
    name: distfactor-launcher

# Any client of a scheduler or a worker can run code on it, so ingress is denied unless the second policy allows it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: distfactor-default
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  egress:
    - ports:
        - { port: 53, protocol: UDP }
        - { port: 53, protocol: TCP }
        - { port: 443, protocol: TCP } # object stores, and the Kubernetes API
        - { port: 6443, protocol: TCP }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: distfactor-cluster
spec:
  podSelector: &cluster
    matchLabels:
      dask.org/cluster-name: distfactor-nightly
  policyTypes: [Ingress, Egress]
  ingress:
    # Workers send blocks directly to each other, on ephemeral ports.
    - from:
        - podSelector: *cluster
    # The operator calls the scheduler to retire workers. Set this to the namespace in which it is installed.
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: dask-operator
      ports:
        - { port: 8786, protocol: TCP }
        - { port: 8787, protocol: TCP }
  egress:
    - to:
        - podSelector: *cluster

apiVersion: v1
kind: Namespace
metadata:
  name: distfactor
  labels:
    # Permission to create a DaskJob implies permission to create pods through the operator. This restricts those pods.
    pod-security.kubernetes.io/enforce: restricted

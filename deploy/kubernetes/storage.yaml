# For the output, the work directory and compiled kernels. The job and all workers mount it concurrently.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: distfactor-data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi

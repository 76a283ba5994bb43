# An ephemeral cluster for one run. The operator sets DASK_SCHEDULER_ADDRESS and DASK_WORKER_NAME in its pods.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: distfactor-nightly
spec:
  job:
    spec:
      restartPolicy: Never # otherwise a failed gate would be retried indefinitely
      automountServiceAccountToken: false
      securityContext: &pod-security
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      volumes: &volumes
        - name: data
          persistentVolumeClaim: { claimName: distfactor-data }
        - name: scratch
          emptyDir: {}
      containers:
        - name: job
          image: &image distfactor:0.1.0
          command: [distfactor, run, /jobs/nightly.toml]
          args: [--scheduler, $(DASK_SCHEDULER_ADDRESS), --output, /data/nightly, --log-format, json]
          env:
            # This pod may start long before the scheduler's pod.
            - { name: DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT, value: 10m }
          envFrom: &credentials
            - secretRef: { name: distfactor-storage, optional: true }
          resources:
            requests: { cpu: 500m, memory: 2Gi }
            limits: { memory: 2Gi }
          securityContext: &container-security
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts: &mounts
            - { name: data, mountPath: /data }
            - { name: scratch, mountPath: /tmp }
  cluster:
    spec:
      worker:
        replicas: 4
        spec:
          automountServiceAccountToken: false
          securityContext: *pod-security
          volumes: *volumes
          containers:
            - name: worker
              image: *image
              command: [dask, worker, $(DASK_SCHEDULER_ADDRESS)]
              args: [--name, $(DASK_WORKER_NAME), --nthreads, "4", --memory-limit, 8GiB, --no-dashboard]
              envFrom: *credentials
              resources:
                requests: { cpu: "4", memory: 8Gi }
                limits: { memory: 8Gi }
              securityContext: *container-security
              volumeMounts: *mounts
      scheduler:
        spec:
          automountServiceAccountToken: false
          securityContext: *pod-security
          volumes: *volumes
          containers:
            - name: scheduler
              image: *image
              command: [dask, scheduler]
              args: [--host, 0.0.0.0, --port, "8786", --dashboard-address, "0.0.0.0:8787"]
              ports:
                - { name: tcp-comm, containerPort: 8786, protocol: TCP }
                - { name: http-dashboard, containerPort: 8787, protocol: TCP }
              readinessProbe:
                httpGet: { port: http-dashboard, path: /health }
                periodSeconds: 2
              resources:
                requests: { cpu: "1", memory: 2Gi }
                limits: { memory: 2Gi }
              securityContext: *container-security
              volumeMounts: *mounts
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: distfactor-nightly
            dask.org/component: scheduler
          ports:
            - { name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP }
            - { name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP }

# A DaskJob has neither a schedule nor a retry limit. This CronJob adds both, and propagates its exit code.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: distfactor-nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 21600
  jobTemplate:
    spec:
      activeDeadlineSeconds: 43200
      backoffLimit: 2
      podFailurePolicy:
        rules:
          # Do not retry deterministic failures: invalid input, no convergence, a damaged file or a failed gate.
          - action: FailJob
            onExitCodes: { containerName: launcher, operator: In, values: [2, 3, 5, 6] }
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: distfactor-launcher
          securityContext:
            runAsNonRoot: true
            seccompProfile: { type: RuntimeDefault }
          containers:
            - name: launcher
              image: distfactor:0.1.0
              command: [python, /launch.py, /config/daskjob.yaml]
              env:
                - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
                - { name: POD_NAMESPACE, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }
                - { name: POD_UID, valueFrom: { fieldRef: { fieldPath: metadata.uid } } }
              resources:
                requests: { cpu: 50m, memory: 256Mi }
                limits: { memory: 512Mi }
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: { drop: [ALL] }
              volumeMounts:
                - { name: config, mountPath: /config, readOnly: true }
          volumes:
            - name: config
              configMap: { name: distfactor-daskjob }

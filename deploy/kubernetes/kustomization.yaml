# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: distfactor
resources:
  - namespace.yaml
  - storage.yaml
  - rbac.yaml
  - network-policy.yaml
  - cronjob.yaml
# The DaskJob is not applied: the CronJob creates it for each run.
configMapGenerator:
  - name: distfactor-daskjob
    files: [daskjob.yaml]

# What both job.yaml and trainjob.yaml need. README.md has the command that fills the Secret in.
# Until then no pod starts.
apiVersion: v1
kind: Secret
metadata:
  name: paceline
type: Opaque
---
# For the run directories. Only node 0 writes them, but every pod of a job has the same volumes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: paceline-runs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 10Gi

# For Kubeflow Trainer, which makes the Service and sets PET_NNODES, PET_NODE_RANK and the rest.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    numNodes: 2
    image: registry.example.com/paceline-train
    command: [paceline, run, --log-dir, /runs, /app/train.py]
    env:
      - name: PACELINE_SECRET
        valueFrom:
          secretKeyRef:
            name: paceline
            key: secret
    resourcesPerNode:
      limits:
        nvidia.com/gpu: 1
  runtimePatches:
    - manager: example.com/paceline
      trainingRuntimeSpec:
        template:
          spec:
            replicatedJobs:
              - name: node
                template:
                  spec:
                    template:
                      spec:
                        terminationGracePeriodSeconds: 40
                        securityContext:
                          fsGroup: 1000
                        containers:
                          - name: node
                            volumeMounts:
                              - name: runs
                                mountPath: /runs
                              - name: shm
                                mountPath: /dev/shm
                        volumes:
                          - name: runs
                            persistentVolumeClaim:
                              claimName: paceline-runs
                          - name: shm
                            emptyDir:
                              medium: Memory

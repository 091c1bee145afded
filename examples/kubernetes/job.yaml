# Gives pod 0 the name train-0.train.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  # These two and PET_NNODES must be equal.
  completions: 2
  parallelism: 2
  # When the job fails, every pod exits with its status, and is made again.
  backoffLimit: 6
  podFailurePolicy:
    rules:
      # A wrong option, or nothing to resume: another try would meet the same.
      - action: FailJob
        onExitCodes:
          operator: In
          values: [2, 4]
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      # After SIGTERM the script has --stop-timeout, 25 s, to save.
      terminationGracePeriodSeconds: 40
      securityContext:
        fsGroup: 1000
      containers:
        - name: node
          image: registry.example.com/paceline-train
          command: [paceline, run, --log-dir, /runs, /app/train.py]
          env:
            - name: PET_NNODES
              value: "2"
            - name: PET_NPROC_PER_NODE
              value: auto
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: PET_MASTER_ADDR
              value: train-0.train
            - name: PACELINE_SECRET
              valueFrom:
                secretKeyRef:
                  name: paceline
                  key: secret
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - name: runs
              mountPath: /runs
            # For NCCL and the DataLoader. Paceline's own shared memory needs none.
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: runs
          persistentVolumeClaim:
            claimName: paceline-runs
        - name: shm
          emptyDir:
            medium: Memory

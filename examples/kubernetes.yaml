# A job on three nodes of eight GPUs. UNTESTED: it needs a Kubernetes cluster, and has not been run on one.
#
# Put in your image, your volume claim and your script, and a secret from `openssl rand -hex 32`. Then:
#
#     kubectl apply -f examples/kubernetes.yaml
#
# `mulligan run` always starts a new job here. To go on from a checkpoint, apply this again with the command
# `mulligan resume --job-dir /shared/train`.
apiVersion: v1
kind: Secret
metadata:
  name: train
stringData:
  # Too short on purpose: Mulligan refuses it.
  secret: replace-me
---
# Gives each pod a name, such as train-0.train.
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
  completions: 3
  parallelism: 3
  # Mulligan recovers inside the pods. A pod that Kubernetes started again would train from step 0.
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      # An eviction sends SIGTERM, and leaves this long for the checkpoint.
      terminationGracePeriodSeconds: 300
      containers:
        - name: train
          image: your-image-with-mulligan-and-criu
          command:
            - mulligan
            - run
            - --nnodes=3
            - --node-rank=$(NODE_RANK)
            - --coordinator=train-0.train:29501
            - --job-dir=/shared/train
            - --checkpoint-every=auto
            - --checkpoint-on=TERM
            - --checkpoint-notice=300s
            - --
            - torchrun
            - --nnodes=3
            - --node-rank=$(NODE_RANK)
            - --master-addr=train-0.train
            - --master-port=29500
            - --nproc-per-node=gpu
            - train.py
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: MULLIGAN_SECRET
              valueFrom:
                secretKeyRef:
                  name: train
                  key: secret
          resources:
            # Without a request, a pod is the first to be starved of CPU or evicted. Ask for most of the node:
            # the memory holds two snapshots of each GPU, and their default budget follows this limit.
            requests:
              cpu: 64
              memory: 1800Gi
            limits:
              memory: 1800Gi
              nvidia.com/gpu: 8
          securityContext:
            # For CRIU. A privileged pod sees all of its node's GPUs, so ask for whole nodes.
            privileged: true
            runAsUser: 0
          volumeMounts:
            - name: shared
              mountPath: /shared
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: your-claim-with-readwritemany
        # For NCCL and DataLoader workers: the default is 64 MiB.
        - name: shm
          emptyDir:
            medium: Memory

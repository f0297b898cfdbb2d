# This file has never been applied to a cluster. It needs the image of deploy/Dockerfile, and a key:
#   kubectl create secret generic omni --from-literal=api-key=...
# For a gated model, add --from-literal=hf-token=... to that command.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: omni
spec:
  replicas: 1
  strategy: {type: Recreate}  # the new pod needs the old one's GPU and volume
  selector:
    matchLabels: {app: omni}
  template:
    metadata:
      labels: {app: omni}
    spec:
      # SIGTERM finishes what runs: up to request_timeout, and then half a minute to stop.
      terminationGracePeriodSeconds: 660
      containers:
        - name: omni
          image: omni-backend
          args: [--model, Shitao/OmniGen-v1-diffusers]
          env:
            - name: OMNI_API_KEY
              valueFrom:
                secretKeyRef: {name: omni, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: omni, key: hf-token, optional: true}
            - {name: HF_HOME, value: /cache/huggingface}
            - {name: OMNI_VIDEO_FOLDER, value: /cache}
            - {name: TRITON_CACHE_DIR, value: /cache/kernels}
            - {name: XDG_DATA_HOME, value: /cache/data}  # stored voices, which cannot be fetched again
          # Triton's ports listen in the pod too, and the same key guards them.
          ports:
            - {name: openai, containerPort: 9000}
            - {name: metrics, containerPort: 8002}
          resources:
            requests: {cpu: 4, memory: 32Gi}
            limits: {nvidia.com/gpu: 1}
          startupProbe:  # an hour, to download and load the weights
            httpGet: {path: /health, port: openai}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 360
          livenessProbe:  # not /health, which fails while a worker restarts
            httpGet: {path: /health/live, port: openai}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: openai}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          lifecycle:
            preStop:  # until the Service has stopped sending new requests
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: cache, mountPath: /cache}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
        - name: cache
          persistentVolumeClaim: {claimName: omni-cache}
---
# The weights and the compiled kernels, so that a new pod does not fetch and compile them again.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: omni-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 200Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: omni
spec:
  selector: {app: omni}
  ports:
    - {name: openai, port: 9000, targetPort: openai}

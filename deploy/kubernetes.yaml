# Untried: this has never been applied to a cluster.
#   docker build -f deploy/Dockerfile --build-arg EXTRA=vllm -t sqs-cloud .      then push it, and set `image` below
#   kubectl create secret generic sqs-cloud --from-literal=keys="$(openssl rand -hex 24)"
#   kubectl apply -f deploy/kubernetes.yaml
# The Service is reachable only inside the cluster. Put a gateway with TLS and WebSockets in front of it, and give that
# the routes and the timeouts of nginx.conf. It needs no sticky sessions.

apiVersion: apps/v1
kind: Deployment
metadata:
  name: sqs-cloud
spec:
  replicas: 3
  strategy:
    # No spare GPUs are needed for a rollout.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: 3900
  selector:
    matchLabels: {app: sqs-cloud}
  template:
    metadata:
      labels: {app: sqs-cloud}
    spec:
      # The sleep below, the drain, and vLLM's own stop.
      terminationGracePeriodSeconds: 90
      # The pod then reaps the workers of an engine that was restarted.
      shareProcessNamespace: true
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: verifier
          image: sqs-cloud
          args:
            - Qwen/Qwen2.5-72B-Instruct
            - --backend=vllm
            - --api-key-file=/etc/sqs-sd/keys
            - --drain-timeout=60
            - --
            - --tensor-parallel-size=4
          ports:
            - {name: http, containerPort: 8765}
          resources:
            limits: {nvidia.com/gpu: 4}
          # /health is 503 while the model loads, while the engine restarts, and while the verifier drains.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 1
          # The verifier restarts its own engine, so it has twenty minutes to.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 20
            failureThreshold: 60
          lifecycle:
            # SIGTERM waits until the Service has stopped sending new requests here.
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: keys, mountPath: /etc/sqs-sd, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: keys
          secret: {secretName: sqs-cloud}
        # Each new pod downloads the model. A volume that already holds it starts sooner.
        - name: cache
          emptyDir: {}
        # vLLM's workers talk through it.
        - name: shared-memory
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: sqs-cloud
spec:
  selector: {app: sqs-cloud}
  ports:
    - {name: http, port: 8765, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sqs-cloud
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: sqs-cloud}

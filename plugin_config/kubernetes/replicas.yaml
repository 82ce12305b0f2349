# Three rerank servers in the namespace `search`. docs/replicas.md has the steps.
apiVersion: apps/v1
kind: StatefulSet           # so that each pod gets its spool back
metadata: {name: rerank, namespace: search}
spec:
  replicas: 3
  serviceName: rerank
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels: {app: rerank}
  template:
    metadata:
      labels: {app: rerank}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: rerank}
      containers:
        - name: rerank
          image: registry.example.com/rerank-server:0.1.0   # built from the Dockerfile
          args: [serve, --releases, $(RERANK_RELEASES), --host, 0.0.0.0, --grpc-port, "50051", --http-port, "8080"]
          workingDir: /var/lib/rerank
          env:
            - {name: RERANK_RELEASES, value: /releases}
          envFrom:
            # RERANK_TOKEN, RERANK_LOG_KEY, OPENSEARCH_URL, OPENSEARCH_USERNAME and OPENSEARCH_PASSWORD
            - secretRef: {name: rerank}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8080}
          # No probe depends on the event log: a pod serves while that is down.
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            grpc: {port: 50051}
            periodSeconds: 5
            timeoutSeconds: 2
          livenessProbe:
            grpc: {port: 50051}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep: {seconds: 5}   # while the Services stop sending it new connections
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/rerank}
            - {name: releases, mountPath: /releases, readOnly: true}
      volumes:
        - name: releases
          persistentVolumeClaim: {claimName: rerank-releases, readOnly: true}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 5Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: rerank-releases, namespace: search}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 5Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: rerank, namespace: search}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: rerank}
---
# Names the pods, for the StatefulSet and for Prometheus.
apiVersion: v1
kind: Service
metadata: {name: rerank, namespace: search}
spec:
  clusterIP: None
  selector: {app: rerank}
  ports: [{name: http, port: 8080, targetPort: http}]
---
# For feedback, which any replica takes.
apiVersion: v1
kind: Service
metadata: {name: rerank-events, namespace: search}
spec:
  selector: {app: rerank}
  ports: [{name: http, port: 8080, targetPort: http}]
---
# A Service balances connections, not calls, so the plugin gets an address for each pod and balances calls
# itself. These addresses outlive their pods, so the JVM's cache of names is never wrong.
apiVersion: v1
kind: Service
metadata: {name: rerank-0, namespace: search}
spec:
  selector: {statefulset.kubernetes.io/pod-name: rerank-0}
  ports: [{name: grpc, port: 50051, targetPort: grpc}]
---
apiVersion: v1
kind: Service
metadata: {name: rerank-1, namespace: search}
spec:
  selector: {statefulset.kubernetes.io/pod-name: rerank-1}
  ports: [{name: grpc, port: 50051, targetPort: grpc}]
---
apiVersion: v1
kind: Service
metadata: {name: rerank-2, namespace: search}
spec:
  selector: {statefulset.kubernetes.io/pod-name: rerank-2}
  ports: [{name: grpc, port: 50051, targetPort: grpc}]

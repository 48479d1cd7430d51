# A RayService for KubeRay. It was read against KubeRay 1.7, and has not run on Kubernetes.
#
# Build the image from a Ray GPU image with `pip install '.[vllm]'`, then:
#   kubectl create secret generic rollgraph --from-literal=ROLLGRAPH_API_KEY=...
#   kubectl apply -f kuberay.yaml
# Trainers connect to http://rollgraph-serve-svc:8000.
#
# A change to serveConfigV2 applies at once. A change to a pod, such as its image, needs a new
# cluster. Apply the file, and then delete the old one. The volume stays.
#   kubectl delete raycluster -l ray.io/originated-from-cr-name=rollgraph
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: rollgraph-state}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 50Gi}}
---
apiVersion: ray.io/v1
kind: RayService
metadata: {name: rollgraph}
spec:
  # A second cluster could not open state_dir while the first has it locked.
  upgradeStrategy: {type: None}
  serveConfigV2: |
    # KubeRay puts each ready worker behind the Service, so each needs a proxy.
    proxy_location: EveryNode
    http_options: {host: 0.0.0.0, port: 8000}
    controller_options:
      runtime_env:
        env_vars:
          # A shorter way from Serve's proxy to the graph, which saves most of a request's CPU.
          RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: rollgraph.transport.proxy.middlewares
    applications:
      - name: rollgraph
        import_path: graphs.rollout:build
        args:
          model: Qwen/Qwen3-8B
          state_dir: /state
          adapter_roots: []
          pools:
            - {name: gpu, backend: vllm, num_gpus: 1, min_replicas: 1, max_replicas: 8}
  rayClusterConfig:
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          securityContext: {fsGroup: 100}  # Ray's images do not run as root
          containers:
            - name: head
              image: registry.example.com/rollgraph:latest
              envFrom: [{secretRef: {name: rollgraph}}]
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources: {limits: {cpu: "4", memory: 16Gi}}
              volumeMounts: [{name: state, mountPath: /state}]
          volumes: [{name: state, persistentVolumeClaim: {claimName: rollgraph-state}}]
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: registry.example.com/rollgraph:latest
                resources: {limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}}
                # Serve may build the graph on any node, and the build reads the key.
                envFrom: [{secretRef: {name: rollgraph}}]

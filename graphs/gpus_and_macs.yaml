# GPU nodes (--labels=engine=vllm) and Macs (--labels=engine=mlx). Either kind may be absent.
# serve run graphs/gpus_and_macs.yaml
proxy_location: HeadOnly
http_options: {host: 127.0.0.1, port: 8000}
logging_config: {log_level: WARNING, enable_access_log: false}
controller_options:
  runtime_env:
    env_vars:
      # A shorter way from Serve's proxy to the graph, which saves most of a request's CPU.
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: rollgraph.transport.proxy.middlewares
applications:
  - name: rollgraph
    import_path: graphs.rollout:build
    args:
      model: Qwen/Qwen3-1.7B
      max_model_len: 8192
      pools:
        - name: gpu
          backend: vllm
          replicas: 2
          num_gpus: 1
          label_selector: {engine: vllm}
        - name: mac
          backend: mlx
          replicas: 2
          # Start each Mac with --resources='{"mac": 1}', so that it gets one replica.
          resources: {mac: 1}
          label_selector: {engine: mlx}
          max_sequences: 16

# vLLM replicas of two GPUs each, on nodes started with --labels=role=rollouts.
# serve run graphs/several_gpus.yaml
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
      model: Qwen/Qwen3-8B
      max_model_len: 16384
      pools:
        - name: gpu
          backend: vllm
          min_replicas: 1
          max_replicas: 4
          num_gpus: 2
          label_selector: {role: rollouts}
          engine: {tensor_parallel_size: 2}

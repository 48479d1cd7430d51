# vLLM on one GPU. Needs pip install '.[vllm]'.
# serve run graphs/one_gpu.yaml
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
          num_gpus: 1
          # Lower this if a trainer shares the GPU.
          engine: {gpu_memory_utilization: 0.9}

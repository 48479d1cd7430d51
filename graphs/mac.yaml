# mlx-lm on one Mac.
# serve run graphs/mac.yaml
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
        - name: mac
          backend: mlx
          engine: {cache_limit_gb: 2}

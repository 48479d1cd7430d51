# mlx-lm on one Mac.
# serve run graphs/mac.yaml
proxy_location: HeadOnly
http_options: {host: 127.0.0.1, port: 8000}
logging_config: {log_level: WARNING, enable_access_log: false}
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
